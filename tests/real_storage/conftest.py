"""Real storage: a new folder under each address in DASKLOAD_TEST_STORAGE, removed afterwards."""

import os
import secrets
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import fsspec
import pytest
from servers import Forward, serving

HDFS_CLIENTS = {
    "hdfs-native": "hdfs_native.fsspec.HdfsFileSystem",
    "libhdfs": "fsspec.implementations.arrow.HadoopFileSystem",
}


class Storage(NamedTuple):
    url: str
    client: str

    @property
    def fs(self):
        return fsspec.url_to_fs(
            self.url, **{"use_listings_cache": False} if self.client == "s3" else {}
        )[0]

    def path(self, name):
        return fsspec.core.strip_protocol(f"{self.url}/{name}")

    def put(self, name, data):
        self.fs.makedirs(self.path(name).rpartition("/")[0], exist_ok=True)
        self.fs.pipe_file(self.path(name), data)
        return f"{self.url}/{name}"

    def files(self, name):
        return {path.removeprefix(self.path(name) + "/") for path in self.fs.find(self.path(name))}

    def get(self, name, folder):
        """A local copy, made without daskload."""
        for file in self.files(name):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (folder / file).write_bytes(self.fs.cat_file(self.path(f"{name}/{file}")))
        return folder

    @contextmanager
    def through_a_relay(self):
        """Yields the relay, and the address and options that lead through it."""
        endpoint = os.environ.get("AWS_ENDPOINT_URL", "") if self.client == "s3" else self.url
        parts = urlsplit(endpoint)
        if not parts.port or parts.scheme == "https":
            pytest.skip("needs a server with a port in its address, and no TLS")
        with serving(Forward, (parts.hostname, parts.port)) as relay:
            relayed = endpoint.replace(f"{parts.hostname}:{parts.port}", relay.address)
            is_s3 = self.client == "s3"
            yield relay, self.url if is_s3 else relayed, {"endpoint_url": relayed} if is_s3 else {}


def pytest_generate_tests(metafunc):
    if "storage" in metafunc.fixturenames:
        addresses = os.environ.get("DASKLOAD_TEST_STORAGE", "").split()
        if not addresses:
            pytest.exit("Set DASKLOAD_TEST_STORAGE to folders' addresses, with spaces between.", 2)
        cases = [
            Storage(url.rstrip("/"), client)
            for url in addresses
            for client in (HDFS_CLIENTS if url.startswith("hdfs:") else [urlsplit(url).scheme])
        ]
        metafunc.parametrize("storage", cases, indirect=True, ids=lambda case: case.client)


def outer_aws_variables(config):
    """As they were before the other tests' conftest hid them. A worker is told by its parent."""
    if hasattr(config, "workerinput"):
        return config.workerinput["aws"]
    hider = config.pluginmanager.get_plugin(str(Path(__file__).parents[1] / "conftest.py"))
    outer = hider.OUTER_ENVIRONMENT
    return {name: outer[name] for name in outer if name.startswith(("AWS_", "BOTO_"))}


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["aws"] = outer_aws_variables(node.config)


def use_s3(variables, monkeypatch):
    """Give this process, and every one that it starts, the user's keys and one named server."""
    import s3fs

    endpoint = variables.get("AWS_ENDPOINT_URL")
    if not endpoint:
        pytest.fail("Set AWS_ENDPOINT_URL to the S3 server. Amazon's is never assumed.")
    for name in list(os.environ):
        if name.startswith(("AWS_", "BOTO_")):
            monkeypatch.delenv(name)
    defaults = {"AWS_EC2_METADATA_DISABLED": "true"}
    # These outrank the endpoint above, and any in a profile.
    pinned = {"AWS_ENDPOINT_URL_S3": endpoint, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false"}
    for name, value in (defaults | variables | pinned).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()  # a client keeps the endpoint that it was made with
    assert s3fs.S3FileSystem().s3.meta.endpoint_url == endpoint  # this makes no request


@pytest.fixture
def storage(request, monkeypatch, tmp_path_factory):
    url, client = request.param
    if client in ("s3", "s3a"):
        use_s3(outer_aws_variables(request.config), monkeypatch)
    if client == "libhdfs" and "CLASSPATH" not in os.environ:
        pytest.skip("libhdfs needs Java, and Hadoop's CLASSPATH")
    if client in HDFS_CLIENTS:  # here, and in every process that a test starts
        choice = f"""
import fsspec, pkgutil
fsspec.register_implementation("hdfs", pkgutil.resolve_name({HDFS_CLIENTS[client]!r}), True)
"""
        (folder := tmp_path_factory.mktemp("site")).joinpath("sitecustomize.py").write_text(choice)
        paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")])]
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))
        exec(choice)
    storage = Storage(f"{url}/test-{secrets.token_hex(4)}", client)
    storage.put("made", b"by daskload's tests")
    yield storage
    storage.fs.rm(storage.path(""), recursive=True)
