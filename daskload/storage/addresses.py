"""From the text of an address to what fsspec is asked to open, and to what may be shown."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from daskload.storage.filesystems import filesystem_for
from daskload.storage.filesystems.base import Filesystem

# The user and password before a host, and a query string, which may be a signature.
_CREDENTIALS = re.compile(r"(?<=://)([^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@|(?<=\S)\?[^\s'\"]+")
_SECRET_OPTION = re.compile("key|secret|token|pass|auth|cred|sas|cookie|connection", re.IGNORECASE)
_CACHES = ("simplecache", "filecache", "blockcache", "cached")


def local_path(url: str) -> str | None:
    """The absolute path, if the address is one. A `::` in it is then part of a name."""
    is_chain = "::" in url and ("://" in url.partition("::")[2] or _is_wrapper(protocol_of(url)))
    if is_chain or protocol_of(url) not in ("file", "local"):
        return None
    path: str = LocalFileSystem._strip_protocol(url)
    before, dots, after = f"{path}/".rpartition("/../")
    if dots:  # where it leads depends on the links before it
        path = f"{os.path.realpath(before + dots)}/{after}"
    return os.path.normpath(path).replace(os.sep, "/")


def protocol_of(url: str) -> str:
    """Of a chain, such as `zip://X.mtx::s3://bucket/a.zip`, the first link's."""
    first, chained, _ = url.partition("::")
    if chained and first in fsspec.available_protocols():
        return first
    return fsspec.core.split_protocol(first)[0] or "file"


def without_caches(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    links = url.split("::")
    kept = [link for link in links[:-1] if protocol_of(f"{link}::") not in _CACHES] + links[-1:]
    if kept == links or local_path(url):
        return url, dict(options)
    # Options that name no link are the first link's.
    protocols = {protocol_of(f"{link}::") for link in kept}
    names = protocols if kept[0] != links[0] else set(options) - set(_CACHES)
    return "::".join(kept), {name: options[name] for name in options if name in names}


def connect(url: str, options: Mapping[str, Any]) -> tuple[Filesystem, str]:
    """The filesystem, which fsspec keeps for each process, and the path within it."""
    links, options = url.split("::"), dict(options)
    protocols = [protocol_of(f"{link}::") for link in links]
    if not all(map(_is_wrapper, protocols[:-1])):
        raise ValueError("fsspec would drop what follows the '::'. Choose a name without it")
    kept = fsspec.get_filesystem_class(protocols[0])._strip_protocol(links[0])
    if (lost := re.search(r"#|\?(?!.*=)", links[0])) and lost[0] not in kept:
        raise ValueError(
            f"fsspec would drop what follows the {lost[0]!r}. Choose a name without it"
        )
    kinds = [filesystem_for(protocol) for protocol in protocols]
    for link, protocol, kind in zip(links, protocols, kinds, strict=True):
        if len(links) == 1 and protocol not in options:
            options = kind.prepare(link, options)
        else:
            options[protocol] = kind.prepare(link, dict(options.get(protocol, {})))
    try:
        fs, path = fsspec.url_to_fs(url, **options)
    except OSError as error:
        raise kinds[0].explain_unconnected(error) from error.__cause__
    return kinds[0](fs), path


def without_credentials(text: str, options: Mapping[str, Any] | None = None) -> str:
    text = _CREDENTIALS.sub("", text)
    for secret in _secret_values(options):
        text = text.replace(secret, "***")
    return text


def place_of(name: str) -> str:
    """One spelling for the many that an address, as manifests show it, can have."""
    name = without_caches(name, {})[0].removeprefix("file://")
    if os.path.isabs(name):
        return os.path.realpath(name)
    scheme, separator, path = name.partition("://")
    if scheme in ("hdfs", "webhdfs"):
        path = os.path.normpath(path).replace(os.sep, "/")
    return {"s3a": "s3", "gcs": "gs"}.get(scheme, scheme) + separator + path


def _is_wrapper(protocol: str) -> bool:
    """Whether it reads through the next link of a chain."""
    if protocol in _CACHES or protocol == "file":
        return protocol != "file"
    parameters = inspect.signature(fsspec.get_filesystem_class(protocol).__init__).parameters
    return "fo" in parameters or "target_protocol" in parameters


def _secret_values(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_values(inner, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif is_secret and isinstance(value, str) and value:
        yield value
