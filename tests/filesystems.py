"""A filesystem over local files that behaves as the least helpful remote ones do."""

import os

import fsspec
from fsspec.spec import AbstractFileSystem


class Plain(AbstractFileSystem):
    """As with libhdfs, times have whole seconds, and a file is replaced by removing it first."""

    protocol, root_marker, cachable = "plain", "/", False
    version_field = "mtime"

    def __init__(self, **options):
        super().__init__(**options)
        self.happened("connect", "")

    @staticmethod
    def happened(action, path):
        """Tests replace this, to look or to fail at that moment."""

    def info(self, path, **_):
        self.happened("info", path)
        stat, kind = os.stat(path), "directory" if os.path.isdir(path) else "file"
        return {"name": path, "size": stat.st_size, "type": kind, self.version_field: stat[8]}

    def ls(self, path, detail=True, **_):
        self.happened("list", path)
        paths = [os.path.join(path, name) for name in os.listdir(path)]
        return [self.info(inner) for inner in paths] if detail else paths

    def _open(self, path, mode="rb", **_):
        self.happened("open", path)
        file = open(path, mode)  # noqa: SIM115
        file.size = os.path.getsize(path)
        return file

    def makedirs(self, path, exist_ok=False):
        os.makedirs(path, exist_ok=exist_ok)

    def rmdir(self, path):
        os.rmdir(path)

    def rm_file(self, path):
        os.remove(path)
        self.happened("remove", path)

    def mv(self, path, target, **_):
        if os.path.exists(target):
            self.rm_file(target)
        os.rename(path, target)
        self.happened("move", target)


fsspec.register_implementation("plain", Plain)
