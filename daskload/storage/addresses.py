"""Parses addresses: what fsspec is asked to open, and what may be shown without secrets."""

import inspect
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

# The user and password before a host, and a query string, which may be a signature.
_CREDENTIALS = re.compile(r"(?<=://)([^/\s]*|[^/\s:]*:(?!\d+/)[^\s@]*)@|(?<=\S)\?[^\s'\"]+")
_LOGIN = re.compile(r"[^/?]*@|[^/:\[]*:(?!\d+[/?])[^@]*@")  # a password may hold a slash
_LINKS = re.compile(r"::(?=[\w+]+://)")  # not the colons of an IPv6 host
_SECRET_OPTION = re.compile(
    "key|secret|token|pass|auth|cred|sas|cookie|connection_str|^params$", re.IGNORECASE
)
_CACHES = ("simplecache", "filecache", "blockcache", "cached")


def local_path(url: str) -> str | None:
    """Returns the absolute path, if the address is one. A `::` in it is then part of a name."""
    is_chain = "::" in url and ("://" in url.partition("::")[2] or is_wrapper(protocol_of(url)))
    if is_chain or protocol_of(url) not in ("file", "local"):
        return None
    path: str = LocalFileSystem._strip_protocol(url)
    before, dots, after = f"{path}/".rpartition("/../")
    if dots:  # where it leads depends on the links before it
        path = f"{os.path.realpath(before + dots)}/{after}"
    return os.path.normpath(path).replace(os.sep, "/")


def protocol_of(url: str) -> str:
    """Finds the protocol. For a chain such as `zip://X.mtx::s3://b/a.zip`, it is the first."""
    first, chained, _ = url.partition("::")
    if chained and first in fsspec.available_protocols():
        return first
    return fsspec.core.split_protocol(first)[0] or "file"


def without_caches(url: str, options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Removes fsspec's caches from a chain, with their options."""
    links = url.split("::")
    kept = [link for link in links[:-1] if protocol_of(f"{link}::") not in _CACHES] + links[-1:]
    if kept == links or local_path(url):
        return url, dict(options)
    # Options that name no link are the first link's.
    protocols = {protocol_of(f"{link}::") for link in kept}
    names = protocols if kept[0] != links[0] else set(options) - set(_CACHES)
    return "::".join(kept), {name: options[name] for name in options if name in names}


def split_secrets(link: str) -> tuple[str, str, str]:
    """Splits one link of a chain into its public part, its `user:password@` and its `?query`."""
    scheme, separator, rest = link.partition("://")
    if not separator:
        return link, "", ""
    is_web = scheme in ("http", "https")
    login = query = ""
    # On the web a lone name may be a token. Elsewhere it is a user's, or an Azure container's.
    found = _LOGIN.match(rest)
    if found and (is_web or ":" in found[0]):
        login, rest = found[0], rest[found.end() :]
    # Elsewhere than on the web, a question mark may belong to a glob.
    if found := re.search(r"\?" if is_web else r"\?[\w.-]+=", rest):
        query, rest = rest[found.start() :], rest[: found.start()]
    return f"{scheme}://{rest}", login, query


def without_secrets(url: str) -> str:
    """Removes any password or query. Unlike `without_credentials`, it keeps a user."""
    return "::".join(split_secrets(link)[0] for link in _LINKS.split(url))


def path_without_secrets(path: str, url: str) -> str:
    """Removes the address's secrets from a path that repeats them, as a web server's does."""
    _, login, query = split_secrets(_LINKS.split(url)[-1])
    return path.replace(f"://{login}", "://", 1).removesuffix(query)


def path_with_secrets(path: str, url: str) -> str:
    """Undoes `path_without_secrets`."""
    _, login, query = split_secrets(_LINKS.split(url)[-1])
    return path.replace("://", f"://{login}", 1) + query


def names_a_secret(option: Any) -> bool:
    return bool(_SECRET_OPTION.search(str(option)))


def without_credentials(text: str, options: Mapping[str, Any] | None = None, url: str = "") -> str:
    """Removes from any text the logins and queries of addresses, and all known secrets."""
    text = _CREDENTIALS.sub("", text)
    logins = (split_secrets(link)[1] for link in _LINKS.split(url))
    passwords = (login.removesuffix("@").split(":", 1)[-1] for login in logins)
    for secret in filter(None, [*_secret_values(options), *passwords]):
        text = text.replace(secret, "***")
    return text


def place_of(name: str) -> str:
    """Normalises an address, so that all its spellings compare equal."""
    name = without_caches(name, {})[0].removeprefix("file://")
    if os.path.isabs(name):
        return os.path.realpath(name)
    scheme, separator, path = name.partition("://")
    if scheme in ("hdfs", "webhdfs"):
        path = os.path.normpath(path).replace(os.sep, "/")
    return {"s3a": "s3", "gcs": "gs"}.get(scheme, scheme) + separator + path


def is_cache(protocol: str) -> bool:
    return protocol in _CACHES


def is_wrapper(protocol: str) -> bool:
    """Whether it reads through the next link of a chain."""
    if protocol in _CACHES or protocol == "file":
        return protocol != "file"
    parameters = inspect.signature(fsspec.get_filesystem_class(protocol).__init__).parameters
    return "fo" in parameters or "target_protocol" in parameters


def _secret_values(value: Any, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secret_values(inner, is_secret or names_a_secret(name))
    elif is_secret and isinstance(value, str) and value:
        yield value
