"""Keeps secrets out of everything that can be saved, and takes them where rows are read.

No object of ours holds a secret. A `Location` holds a `Credentials`, which only names an entry in
this process's memory, so pickles, YAML and copies have nothing to leak. An entry reaches

- a forked child with the rest of its parent's memory;
- a spawned child, such as a loader's worker, through multiprocessing's own pickler;
- a Dask worker inside a `WithSecrets` task.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

from daskload.storage import addresses

# Text under any other name counts as a secret, since a header can be called anything.
_HARMLESS_OPTION = re.compile(
    r"endpoint(_url)?|region(_name)?|profile(_name)?|project|account_(name|host)|host|user(name)?"
    r"|cache_storage|(default_)?cache_type|addressing_style|signature_version|mode|verify|dfs\..*"
)
_SALT = secrets.token_bytes(16)


@dataclass(frozen=True, repr=False)
class Secret:
    """An address and its options, as the user gave them. Its repr shows neither."""

    url: str
    options: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Credentials:
    """Names a `Secret`, and tells nothing about it."""

    id: str
    purpose: str  # what it opens; the same in a process that opens the same address again
    names: str  # of what was withheld, for a message

    def find(self) -> Secret | None:
        """Finds its own secret, or else the last that was given here for the same address."""
        if self.id in _secrets:
            return _secrets[self.id]
        latest = _latest.get(self.purpose)
        return _secrets[latest.id] if latest else None

    def missing(self) -> LookupError:
        return LookupError(
            f"it came from a pickle or a checkpoint, which never holds its credentials "
            f"({self.names}). Open it again with them in this process, and use what that returns"
        )


_secrets: dict[str, Secret] = {}  # by id
_latest: dict[str, Credentials] = {}  # by purpose


def withhold(url: str, options: Mapping[str, Any]) -> tuple[dict[str, Any], Credentials | None]:
    """Put the secrets away. Returns the options that are left, and a stand-in for all the rest."""
    public_url = addresses.without_secrets(url)
    public_options, names = _split_options(options)
    if public_url != url:
        names.append("part of the address")
    if not names:
        return public_options, None
    purpose = repr([public_url, sorted(public_options.items(), key=repr)])
    if url.count("?") > public_url.count("?"):  # a query may choose the file, so no other will do
        purpose += hashlib.blake2b(url.encode(), key=_SALT, digest_size=16).hexdigest()
    credentials = _latest.get(purpose)
    if credentials is None or _secrets[credentials.id] != Secret(url, options):
        credentials = Credentials(secrets.token_hex(16), purpose, ", ".join(names))
        _secrets[credentials.id] = Secret(url, _copied(options))
        _latest[purpose] = credentials
    return public_options, credentials


def secrets_in(thing: Any) -> dict[str, Secret]:
    """Finds the secrets that `thing` needs and no others, by pickling it to nowhere."""
    if not _secrets:
        return {}
    import cloudpickle  # type: ignore[import-untyped]

    found: dict[str, Secret] = {}

    class Finder(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, inner: Any) -> Any:
            secret = inner.find() if isinstance(inner, Credentials) else None
            if secret:
                found[inner.id] = secret
            return super().reducer_override(inner)

    with open(os.devnull, "wb") as nowhere:
        Finder(nowhere, protocol=5, buffer_callback=lambda buffer: None).dump(thing)
    return found


def receive(sent: Mapping[str, Secret]) -> None:
    """Keep secrets that came from another process, for the objects that came with them."""
    _secrets.update(sent)


class WithSecrets:
    """The function of a Dask task, which takes the secrets that it needs to its worker.

    They travel in a closure. Dask's cloudpickle can send one, whereas `pickle`, `torch.save` and
    Lightning refuse it, so they cannot save a Dask array's secrets either.
    """

    def __init__(self, work: Callable[..., Any]) -> None:
        self._work = work
        self._sent: Callable[[], dict[str, Secret]] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._sent:
            receive(self._sent())
        return self._work(*inputs)

    def __getstate__(self) -> dict[str, Any]:
        sent = self._sent  # a scheduler passes on what it was given
        needed = secrets_in(self._work) if sent is None else {}
        if needed:

            def credentials_that_must_not_be_saved() -> dict[str, Secret]:
                return needed

            sent = credentials_that_must_not_be_saved
        return {"_work": self._work, "_sent": sent}


def _split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the options that are known to be no secret, and the names of the others."""
    public: dict[str, Any] = {}
    withheld: list[str] = []
    for name, value in options.items():
        if isinstance(value, Mapping) and not addresses.names_a_secret(name):
            inner, inner_withheld = _split_options(value)
            if inner or not inner_withheld:
                public[name] = inner
            withheld += [f"{name}.{inner_name}" for inner_name in inner_withheld]
        elif _is_harmless(str(name), value):
            public[name] = value
        else:
            withheld.append(str(name))
    return public, withheld


def _is_harmless(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool):
        return True
    if addresses.names_a_secret(name):
        return False
    if isinstance(value, str | os.PathLike):
        text = str(value)
        return bool(_HARMLESS_OPTION.fullmatch(name)) and addresses.without_secrets(text) == text
    return isinstance(value, int | float)


def _copied(options: Mapping[str, Any]) -> dict[str, Any]:
    """Copies nested dicts but not their values, as an option may be a session."""
    return {
        name: _copied(value) if isinstance(value, dict) else value
        for name, value in options.items()
    }


def _arrived(id: str, purpose: str, names: str, secret: Secret | None) -> Credentials:
    if secret:
        receive({id: secret})
    return Credentials(id, purpose, names)


# This pickler writes only to the pipes between processes.
ForkingPickler.register(Credentials, lambda c: (_arrived, (c.id, c.purpose, c.names, c.find())))
ForkingPickler.register(WithSecrets, lambda task: (WithSecrets, (task._work,)))
