"""Creates folders that only this user can enter, for rows kept on a disk that others share."""

import os
import stat
import sys
from pathlib import Path

from daskload.storage.failures import StorageError

_OWNER_ONLY = 0o700


def make_private_folder(path: str | Path, keyword: str) -> None:
    """Create the folder with mode 0700, or give that mode to an existing one of this user's.

    It is for a folder that daskload names, never the user's own. A link or another user's folder
    is refused, since its owner could read or replace the files. `keyword` is the argument with
    which the user can choose another place.
    """
    cure = f"Choose another folder with {keyword}=."
    try:
        if not os.path.lexists(path):
            Path(path).mkdir(_OWNER_ONLY, parents=True, exist_ok=True)
        found = os.lstat(path)
        if not stat.S_ISDIR(found.st_mode):
            raise StorageError(f"{path} is a link or a file, not a folder. {cure}")
        if sys.platform == "win32":  # which has neither user ids nor modes
            return
        if found.st_uid != os.geteuid():
            raise StorageError(f"{path} belongs to another user, who could read its rows. {cure}")
        if found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            os.chmod(path, _OWNER_ONLY)
    except OSError as error:
        raise StorageError(f"Cannot create {path}: {error.strerror}. {cure}") from None
