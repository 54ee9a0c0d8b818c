"""Connects to a filesystem through fsspec, and keeps one client where each would be costly.

fsspec keeps a client for each thread, for ever, and every request has a thread of its own.
"""

import os
import re
import threading
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.utils import tokenize

from daskload.storage import addresses
from daskload.storage.filesystems import filesystem_for
from daskload.storage.filesystems.base import Filesystem

# By process. A forked child leaves its parent's alone, as closing one would wait for ever.
_shared: dict[int, dict[str, Any]] = {}
_locks: dict[int, threading.Lock] = {}


def connect(url: str, options: Mapping[str, Any]) -> tuple[Filesystem, str]:
    """Connects to the address's filesystem. Returns it, and the path within it."""
    links = url.split("::")
    options = dict(options)
    protocols = [addresses.protocol_of(f"{link}::") for link in links]
    _require_whole(links, protocols)
    kinds = [filesystem_for(protocol) for protocol in protocols]
    is_shared = kinds[-1].is_shared and all(map(addresses.is_cache, protocols[:-1]))
    # fsspec must not keep a shared client too, or it could never be dropped.
    unkept: dict[str, Any] = {"skip_instance_cache": True} if is_shared else {}
    for link, protocol, kind in zip(links, protocols, kinds, strict=True):
        if len(links) == 1 and protocol not in options:
            options = kind.prepare(link, options) | unkept
        else:
            options[protocol] = kind.prepare(link, dict(options.get(protocol, {}))) | unkept
    try:
        if is_shared:
            fs, path = _shared_client(links, protocols, options)
        else:
            fs, path = fsspec.url_to_fs(url, **options)
    except OSError as error:
        raise kinds[0].explain_unconnected(error) from error.__cause__
    return kinds[0](fs), path


def drop_shared_clients() -> None:
    """Make the next requests connect anew. Each old client closes when its last request ends."""
    _shared.pop(os.getpid(), None)


def _shared_client(
    links: list[str], protocols: list[str], options: dict[str, Any]
) -> tuple[Any, str]:
    served_by = fsspec.get_filesystem_class(protocols[-1])
    server = served_by._get_kwargs_from_urls(links[-1])
    key = tokenize(served_by, protocols, server, options, os.environ.get("HADOOP_USER_NAME"))
    with _locks.setdefault(os.getpid(), threading.Lock()):
        clients = _shared.setdefault(os.getpid(), {})
        if key not in clients:
            clients[key] = fsspec.url_to_fs("::".join(links), **options)[0]
        return clients[key], served_by._strip_protocol(links[-1])


def _require_whole(links: list[str], protocols: list[str]) -> None:
    """Refuse an address of which fsspec would keep only a part, and so open another file."""
    if not all(map(addresses.is_wrapper, protocols[:-1])):
        raise ValueError("fsspec would drop what follows the '::'. Choose a name without it")
    kept = fsspec.get_filesystem_class(protocols[0])._strip_protocol(links[0])
    lost = re.search(r"#|\?(?!.*=)", links[0])
    if lost and lost[0] not in kept:
        raise ValueError(
            f"fsspec would drop what follows the {lost[0]!r}. Choose a name without it"
        )
