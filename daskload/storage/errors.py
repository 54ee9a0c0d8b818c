"""Classifies the errors of filesystems. This is the only place that decides what one means.

| Kind      | For example                                   | Then                               |
|-----------|-----------------------------------------------|------------------------------------|
| passing   | a timeout, a lost connection, 503, safe mode  | tried again; finished work is kept |
| missing   | 404, no such file                             | left to the caller                 |
| permanent | denied, a full disk, a mistake in a program   | raised at once                     |

Damage is no error of a filesystem's: it is wrong bytes that arrive the same way every time.

Libraries are known by their errors' names and attributes, so that none needs to be installed.
"""

import errno
import re
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import Any

from daskload.core.errors import DaskloadError


class StorageError(DaskloadError):
    """A filesystem has failed, as on a full disk, a denied request or a lasting outage."""


class MissingFileError(StorageError):
    """The file, or the part of it that was asked for, is not there."""


class DiskFullError(StorageError):
    """There is no room for a file."""

    pass


class UnavailableError(StorageError):
    """The fault may pass, and says nothing about the data."""


class BrokenStreamError(UnavailableError):
    """A streamed write failed. It was not retried, as only writing the file anew would do."""


class EndOfFileError(Exception):
    """A file ends early. `EOFError` will not do, as some clients mean a lost connection by it."""


class FailureKind(Enum):
    PASSING = auto()
    MISSING = auto()
    DENIED = auto()
    FULL = auto()
    TOO_MANY_FILES = auto()
    PERMANENT = auto()


_STATUSES = {
    FailureKind.MISSING: (404, 410),
    FailureKind.DENIED: (401, 403, 407),
    FailureKind.FULL: (507,),
    FailureKind.PERMANENT: (501, 505),
    FailureKind.PASSING: (408, 425, 429, *range(500, 600)),
}
_PASSING_S3_CODES = ("RequestTimeout", "OperationAborted")  # which come with 400 and 409
# Hadoop's classes matter more than the status, since WebHDFS answers 403 for any IOException.
_JAVA_CLASS = re.compile(r'(?:RPCError\("|^)(?:org\.apache|java)[\w.]*\.(\w+)Exception')
_JAVA_CLASSES = {
    FailureKind.MISSING: "FileNotFound|ParentNotDirectory",
    FailureKind.DENIED: "AccessControl|Security|Authorization",
    FailureKind.FULL: ".*QuotaExceeded",
    FailureKind.PASSING: "IO|EOF|Connect.*|Socket.*|Standby|Retriable|SafeMode|BlockMissing|"
    "NotReplicatedYet|RecoveryInProgress|AlreadyBeingCreated|LeaseExpired",
}
_PASSING_NAMES = {
    *("ConnectionError", "TimeoutError"),  # Python's; requests and botocore have their own
    *("Timeout", "ChunkedEncodingError"),  # requests
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("IncompleteRead", "TransportError"),  # http.client, httpx
}
_PASSING_TEXTS = ("DataTransferError", "BlocksNotFound", "IOError(")  # hdfs-native's RuntimeError
# Many clients give a bare OSError for any trouble in transit. libhdfs numbers it 255, and calls
# safe mode EROFS.
_PASSING_NUMBERS = (
    None,
    255,
    errno.EIO,
    errno.EBUSY,
    errno.EROFS,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
)


def kind_of(error: BaseException, *, is_remote: bool = True) -> FailureKind:
    """Classifies an error.

    Its causes come first, because fsspec calls any failure to describe a web address a missing
    file.
    """
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return FailureKind.FULL
    if isinstance(error, StorageError):
        return FailureKind.PASSING if isinstance(error, UnavailableError) else FailureKind.PERMANENT
    if any(map(_is_out_of_descriptors, _causes(error))):  # clients report it as a lost connection
        return FailureKind.TOO_MANY_FILES
    if is_remote:
        for cause in reversed(list(_causes(error))):
            kind = _told_by_server(cause) or _told_by_network(cause)
            if kind:
                return kind
    if isinstance(error, FileNotFoundError | NotADirectoryError | EndOfFileError):
        return FailureKind.MISSING
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden: "):  # gcsfs
        return FailureKind.DENIED
    is_bare = type(error) is OSError and error.errno in _PASSING_NUMBERS
    is_passing = is_bare or str(error).startswith(_PASSING_TEXTS)
    return FailureKind.PASSING if is_passing and is_remote else FailureKind.PERMANENT


def storage_error(
    kind: FailureKind, failed: str, error: BaseException, reason: str
) -> StorageError:
    """Words an error for users. `failed` says what was tried, and `reason` what went wrong."""
    if kind is FailureKind.MISSING:
        if "NoSuchBucket" in reason:
            reason = "there is no such bucket. Create it first, or check its name and the endpoint"
        elif not isinstance(error, EndOfFileError):
            reason = "there is no such file or folder"
        return MissingFileError(f"{failed}: {reason}.")
    if kind is FailureKind.FULL:
        return DiskFullError(
            f"{failed}: the disk is full. Free some space, or choose another destination or "
            "scratch folder."
        )
    if kind is FailureKind.TOO_MANY_FILES:
        return StorageError(
            f"{failed}: this process has too many open files. Raise its limit with `ulimit -n`, or "
            "use fewer threads."
        )
    if kind is FailureKind.PASSING:
        seconds = retry_after(error)
        asked = f", and it asks for {seconds:.0f} s of rest" if seconds > 0 else ""
        return UnavailableError(
            f"{failed}: {reason}. The storage is not answering properly{asked}. Check the address "
            "and the server, and try again: finished work is kept."
        )
    if kind is FailureKind.DENIED:
        return StorageError(
            f"{failed}: permission denied ({reason}). Check its permissions, and the credentials."
        )
    return StorageError(f"{failed}: {reason}.")


def reason_of(error: BaseException) -> str:
    """Extracts what the library said, without any Java trace. It may hold credentials."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        return reason_of(error.__cause__)
    text = str(getattr(error, "strerror", "") or error) or type(error).__name__
    return re.split(r"\n\tat |\\n\\tat ", text)[0].rstrip(".")


def retry_after(error: BaseException) -> float:
    """Reads for how many seconds the server asked to be left alone."""
    for cause in _causes(error):
        _, headers = _response_of(cause)
        text = headers.get("Retry-After") or headers.get("retry-after")
        if text:
            with suppress(ValueError):
                if text.strip().isdigit():
                    return int(text)
                return parsedate_to_datetime(text).timestamp() - time.time()
    return 0


def status_of(error: BaseException) -> int | None:
    return next(filter(None, (_response_of(cause)[0] for cause in _causes(error))), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        # requests and urllib3 wrap the socket's error without naming it as the cause.
        is_wrapper = type(error).__module__.startswith(("requests.", "urllib3."))
        error = error.__cause__ or (error.__context__ if is_wrapper else None)


def _is_out_of_descriptors(error: BaseException) -> bool:
    if getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE):
        return True
    # A Hadoop server may say the same of itself, and that can pass.
    return "Too many open files" in str(error) and not _JAVA_CLASS.search(str(error))


def _response_of(error: BaseException) -> tuple[int | None, Any]:
    """Finds an error's HTTP status and headers."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):  # botocore
        metadata = response.get("ResponseMetadata", {})
        return metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders", {})
    holder = error if response is None else response
    # As requests, httpx and Azure name it; aiohttp and urllib; gcsfs.
    names = ["status_code", "status"]
    if type(error).__name__ == "HttpError":
        names.append("code")
    numbers = (getattr(holder, name, None) for name in names)
    status = next((n for n in numbers if isinstance(n, int) and 400 <= n < 600), None)
    return status, getattr(holder, "headers", None) or {}


def _told_by_server(error: BaseException) -> FailureKind | None:
    if java := _JAVA_CLASS.search(str(error)):
        kinds = (kind for kind, names in _JAVA_CLASSES.items() if re.fullmatch(names, java[1]))
        return next(kinds, FailureKind.PERMANENT)
    if status := _response_of(error)[0]:
        if any(f"({code})" in str(error) for code in _PASSING_S3_CODES):
            return FailureKind.PASSING
        kinds = (kind for kind, statuses in _STATUSES.items() if status in statuses)
        return next(kinds, FailureKind.PERMANENT)
    return None


def _told_by_network(error: BaseException) -> FailureKind | None:
    if isinstance(error, ssl.SSLCertVerificationError):
        return FailureKind.PERMANENT
    if isinstance(error, socket.gaierror):
        return FailureKind.PASSING if error.errno == socket.EAI_AGAIN else FailureKind.PERMANENT
    is_passing = any(base.__name__ in _PASSING_NAMES for base in type(error).__mro__)
    return FailureKind.PASSING if is_passing else None
