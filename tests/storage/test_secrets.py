"""Secrets reach the tasks and workers that read rows, and nothing that can be saved."""

import base64
import copy
import io
import pickle
import shutil
from typing import NamedTuple

import cloudpickle
import pytest
import torch
import yaml
from filesystems import Plain
from helpers import SMALL, assert_same, flat, python, row_ids, snapshot
from servers import Files, serving
from torch.utils.data import DataLoader

import daskload
from daskload.torch import Loader, SparseDataset, SparseIterableDataset

SECRET = "s3cr3t-value"
WAYS = {  # of giving it: an address, and options
    "header": ("http://{host}/{name}", {"headers": {"X-Lab": SECRET}}),
    "password": (f"http://ada:{SECRET}@{{host}}/{{name}}", {}),
    "query": (f"http://{{host}}/{{name}}?sig={SECRET}", {}),
    "cache": (f"simplecache::http://{{host}}/{{name}}?sig={SECRET}", {}),
}


class Guarded(Files):
    def do_GET(self):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic "))
        is_known = SECRET in f"{self.path} {self.headers} {login}"
        return super().do_GET() if is_known else self.reply(401)

    do_HEAD = do_GET


class Site(NamedTuple):
    host: str
    way: str

    def url(self, name):
        return WAYS[self.way][0].format(host=self.host, name=name)

    @property
    def options(self):
        return WAYS[self.way][1]

    def stored(self):
        return daskload.open_dataset(self.url("data"), storage_options=self.options)

    def in_place(self):
        columns = {"columns": {"indices": "i", "values": "v"}, "file_field": "file"}
        return daskload.open_parquet(self.url("t.parquet"), storage_options=self.options, **columns)


@pytest.fixture(scope="module")
def host(source, dataset, tmp_path_factory):
    root = tmp_path_factory.mktemp("guarded")
    shutil.copytree(dataset.url, root / "data")
    shutil.copy(source.features_path, root)
    source.write_table(root / "t.parquet")
    (root / "names.txt").write_text("".join(f"f{number}\n" for number in range(60)))
    with serving(Guarded, root) as server:
        yield server.address


@pytest.fixture(params=WAYS)
def site(request, host):
    return Site(host, request.param)


def saved(thing):
    """In every common way."""
    torch.save(thing, file := io.BytesIO())
    return pickle.dumps(thing) + cloudpickle.dumps(thing) + file.getvalue()


def test_nothing_that_is_saved_holds_a_secret(site, source):
    stored, table = site.stored(), site.in_place()
    things = [stored, table, stored.split([0.5, 0.5]), daskload.concat([stored, stored])]
    things += [daskload.mix([stored, stored]), Loader(table, 10), daskload.batches(stored, 10)]
    things += [SparseIterableDataset(stored, 10), SparseDataset(stored)]
    for thing in things:
        assert SECRET.encode() not in saved(thing) + saved(copy.deepcopy(thing))
    assert SECRET not in yaml.dump(stored)
    source.assert_stored_in(copy.deepcopy(stored))
    source.assert_stored_in(pickle.loads(pickle.dumps(stored)))


@pytest.mark.parametrize(
    "options",
    [
        {"key": "ada", "secret": SECRET},
        {"client_kwargs": {"aws_session_token": SECRET}},
        {"endpoint_url": f"http://ada:{SECRET}@storage.invalid"},
        {"token": {"private_key": SECRET}},
        {"anything": [SECRET]},
    ],
)
def test_options_of_any_shape_are_withheld(dataset, tmp_path, options):
    for url in (dataset.url, f"plain://{dataset.url}"):
        rows = daskload.open_dataset(url, storage_options=options)
        writer = daskload.ResultWriter(f"plain://{tmp_path}", rows, storage_options=options)
        assert SECRET.encode() not in saved([rows, writer])


def test_nothing_that_a_job_stores_holds_a_secret(site, tmp_path):
    others = {"feature_names": site.url("names.txt"), "file_field": "file"}
    fields = {"again": {"file": site.url("X.mtx")}}
    rows = daskload.convert(
        site.url("X.mtx"), tmp_path / "a", source_options=site.options, fields=fields, **others
    )
    daskload.save(site.in_place(), tmp_path / "b")
    assert SECRET not in repr([snapshot(tmp_path), saved(rows)])


def test_a_password_that_a_library_repeats_is_not_shown(dataset, monkeypatch):
    def refuse(action, path):
        raise ValueError(f"ada cannot log in with {SECRET}")

    monkeypatch.setattr(Plain, "happened", staticmethod(refuse))
    with pytest.raises(daskload.DatasetError, match=r"log in with \*\*\*"):
        daskload.open_dataset(f"plain://ada:{SECRET}@host/data")


@pytest.mark.slow
def test_lightning_saves_no_secret(host, tmp_path):
    import lightning
    from lightning.pytorch.loggers import CSVLogger

    class Module(lightning.LightningModule):
        def __init__(self, rows, others):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(rows.n_features, 1)

        def training_step(self, batch):
            return self.layer(batch.features).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    rows, *others = (Site(host, way).stored() for way in WAYS)
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=1, logger=CSVLogger(tmp_path), **quiet)
    trainer.fit(Module(rows, others), Loader(rows, 500))
    (settings,), (checkpoint,) = tmp_path.rglob("hparams.yaml"), tmp_path.rglob("*.ckpt")
    for file in (settings, checkpoint):
        assert host.encode() in file.read_bytes()
        assert SECRET.encode() not in file.read_bytes()


ELSEWHERE = """
import pickle, sys, daskload, pytest
folder, url, options = sys.argv[1], sys.argv[2], eval(sys.argv[3])
view, signed, public, local = pickle.load(open(folder + "/things", "rb"))
assert public.to_scipy()[0].shape == local.to_scipy()[0].shape == (1000, 60)
with pytest.raises(daskload.DatasetError, match=r"credentials .headers.X-Lab.*Open it again"):
    view.to_scipy()
with pytest.raises(daskload.DatasetError, match=r"credentials .part of the address"):
    signed.to_scipy()
daskload.open_dataset(url, storage_options=options)
assert view.to_scipy()[0].shape == (2, 60)
"""


@pytest.mark.slow
def test_a_pickle_asks_for_its_secrets_elsewhere(host, web, dataset, tmp_path):
    site, harmless = Site(host, "header"), {"block_size": 2**20, "cache_type": "none"}
    things = [site.stored().select([1, 2]), Site(host, "query").stored()]
    things += [daskload.open_dataset(f"http://{web.address}/data", storage_options=harmless)]
    things += [daskload.open_dataset(dataset.url, storage_options=site.options)]
    (tmp_path / "things").write_bytes(pickle.dumps(things))
    python("-c", ELSEWHERE, tmp_path, site.url("data"), site.options)


@pytest.mark.parametrize(
    "start", ["fork", "spawn", pytest.param("forkserver", marks=pytest.mark.slow)]
)
def test_loader_workers_get_them(host, start):
    rows = copy.deepcopy(daskload.concat([Site(host, way).stored() for way in WAYS]))
    workers = {"num_workers": 1, "multiprocessing_context": start, "timeout": 200}
    batches = DataLoader(SparseIterableDataset(rows, 500), None, **workers)
    assert sorted(flat(row_ids(batches))) == list(range(4000))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["threads", "processes", "client"])
def test_dask_tasks_get_them(host, source, tmp_path, request, name):
    import dask

    scheduler = request.getfixturevalue("client") if name == "client" else name
    header, query = Site(host, "header"), Site(host, "query")
    with dask.config.set(num_workers=1):
        keywords = {"source_options": header.options, "scheduler": scheduler, **SMALL}
        rows = daskload.convert(header.url("X.mtx"), tmp_path / "a", **keywords)
        assert_same(rows.to_scipy()[0], source.features)
        rows = daskload.save(query.in_place(), tmp_path / "b", scheduler=scheduler)
        assert_same(rows.to_scipy()[0], source.features)
        arrays = copy.deepcopy(daskload.to_dask(Site(host, "password").stored()))
        features, ids = dask.compute(arrays.features, arrays.row_ids, scheduler=scheduler)
        assert_same(features.tocsr(), source.features[ids])


@pytest.mark.slow
def test_a_dask_array_carries_only_its_own_secrets_and_cannot_be_saved_with_them(host, dataset):
    features = daskload.to_dask(Site(host, "header").stored()).features
    with pytest.raises((AttributeError, pickle.PicklingError), match="must_not_be_saved"):
        pickle.dumps(features)
    assert SECRET.encode() not in saved(daskload.to_dask(dataset).features)
