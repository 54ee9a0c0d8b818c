import gzip
import os
import shutil
import signal
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from helpers import Matrices, random_matrix, write_mtx
from hypothesis import HealthCheck, settings
from servers import Files, serving

import daskload
from daskload.storage.location import Location

# Before anything imports an AWS client: dummy keys, and no looking elsewhere for real ones.
OUTER_ENVIRONMENT = dict(os.environ)
for name in list(os.environ):
    if name.startswith("AWS_") or name in ("RANK", "WORLD_SIZE"):
        del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_ENDPOINT_URL="no endpoint",  # so a client that was given none fails, and never asks Amazon
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    OMP_NUM_THREADS="1",
    # So that the processes which tests start can import the helpers.
    PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parent)])),
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
)

# A shell's background job ignores Ctrl-C, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A case that starts fresh interpreters is slow, and its twin on threads or forks is not."""
    for item in items:
        settings = item.callspec.id.split("-") if hasattr(item, "callspec") else ()
        if {"spawn", "processes"} & set(settings):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def real_data():
    """Public data sets, which are not ours to ship; docs/development.md says where they go."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("DASKLOAD_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs the real data sets; set DASKLOAD_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """1,000 rows in two MatrixMarket files; some rows are empty."""
    folder = tmp_path_factory.mktemp("source")
    features = random_matrix(1000, 60, per_row=6, seed=1)
    labels = random_matrix(1000, 12, per_row=2, seed=2).sign()
    paths = write_mtx(folder / "X.mtx", features), write_mtx(folder / "Y.mtx", labels)
    return Matrices(features, labels, *paths)


@pytest.fixture(scope="session")
def dataset(source, tmp_path_factory):
    """`source`, shuffled, in several parts and some 40 row groups. Do not change it."""
    return source.convert(tmp_path_factory.mktemp("dataset"))


@pytest.fixture(scope="session", params=["stored", "in place"])
def any_dataset(request, source, tmp_path_factory):
    """`source` as each kind of segment. The table has 7 row groups, in several slices each."""
    if request.param == "stored":
        return request.getfixturevalue("dataset")
    return source.open_in_place(source.write_table(tmp_path_factory.mktemp("table") / "t.parquet"))


@pytest.fixture
def convert_text(tmp_path):
    """Convert a file with this content, and give the dataset."""

    def convert(content, name="input.mtx", **keywords):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return daskload.convert(path, tmp_path / "out", overwrite=True, **keywords)

    return convert


@pytest.fixture
def impatient(monkeypatch):
    """Passing faults are given up on after a second, and silence after half of one."""
    monkeypatch.setattr("daskload.storage.retries.PATIENCE_SECONDS", 1)
    monkeypatch.setattr("daskload.storage.retries.SILENCE_SECONDS", 0.5)


@pytest.fixture
def written(monkeypatch):
    """The names of the files that are written."""
    names, write = [], Location.write
    monkeypatch.setattr(
        Location, "write", lambda file, *pieces: (names.append(file.name), write(file, *pieces))
    )
    return names


@pytest.fixture
def web(source, dataset, tmp_path):
    """A web server with `source`'s files, and `dataset` as data/."""
    root = tmp_path / "www"
    shutil.copytree(dataset.url, root / "data")
    shutil.copy(source.features_path, root)
    (root / "Y.mtx.gz").write_bytes(gzip.compress(source.labels_path.read_bytes()))
    with serving(Files, root) as server:
        yield server


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    preload = {"preload": ["daskload.dashboard"]}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, scheduler_kwargs=preload, **loopback
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def batch(dataset, device):
    from daskload.torch import Loader

    return next(iter(Loader(dataset, 50, device=device)))


@pytest.fixture(
    scope="session", params=["bibtex/test.xc.txt.gz", "yeast/test.svm.gz", "a float64 view"]
)
def exportable(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exportable")
    if "/" in request.param:
        return daskload.convert(request.getfixturevalue("real_data") / request.param, folder)
    features = random_matrix(600, 70_000, per_row=1, seed=3, dtype="float64")
    features.data *= np.resize([-1e-300, 1e300, 1], features.nnz)
    labels = random_matrix(600, 5, per_row=1, seed=4).sign()
    whole = daskload.convert(features, folder, labels=labels, dtype="float64", row_group_bytes=2000)
    return whole.split([0.8, 0.2])[0]


@pytest.fixture
def gpus(monkeypatch):
    from cuda_stand_in import Gpus

    from daskload.torch import transfer

    # No stream may pass between a stand-in and a real GPU, or another stand-in.
    for name, value in vars(transfer).items():
        if hasattr(value, "cache_clear"):
            monkeypatch.setattr(transfer, name, cache(value.__wrapped__))
    with Gpus().installed(monkeypatch) as gpus:
        yield gpus
