"""Each kind of storage behind one small interface, with what it does and does not promise.

| Storage                      | A new file appears whole | A file is replaced in one step |
|------------------------------|--------------------------|--------------------------------|
| Local disks                  | by renaming              | yes                            |
| Object stores                | by itself                | yes                            |
| WebHDFS, hdfs-native         | by renaming              | yes                            |
| libhdfs, and anything else   | by renaming              | no: it is missing for a moment |
"""

from typing import Any

import fsspec

from daskload.storage.filesystems.base import Archive, Filesystem, Local
from daskload.storage.filesystems.hdfs import Libhdfs, NativeHdfs, WebHdfs
from daskload.storage.filesystems.objects import S3, Azure, Hub, Memory, ObjectStore, Web

_BY_CLASS_NAME: dict[str, type[Filesystem]] = {
    "LocalFileSystem": Local,
    "MemoryFileSystem": Memory,
    "HTTPFileSystem": Web,
    "S3FileSystem": S3,
    "GCSFileSystem": ObjectStore,
    "AzureBlobFileSystem": Azure,
    "HfFileSystem": Hub,
    "WebHDFS": WebHdfs,
    "HdfsFileSystem": NativeHdfs,
    "ViewfsFileSystem": NativeHdfs,
    "HadoopFileSystem": Libhdfs,
    "AbstractArchiveFileSystem": Archive,
}


def filesystem_for(protocol: str) -> type[Filesystem]:
    """By the class that fsspec has for the protocol: either of two may serve `hdfs://`."""
    served_by: Any = fsspec.get_filesystem_class(protocol)
    kinds = (_BY_CLASS_NAME.get(base.__name__) for base in served_by.__mro__)
    return next(filter(None, kinds), Filesystem)
