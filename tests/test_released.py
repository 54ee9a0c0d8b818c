"""All that a user of a release may have stored still opens, and gives what it gave."""

import json
import shutil
import zlib
from functools import cache

import anndata
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from helpers import ROOT, snapshot
from released import behaviour, release_2, surface
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload import steps
from daskload.cli.main import main
from daskload.torch import Loader

RELEASE = ROOT / "tests/fixtures/release-1"
RELEASE_2 = RELEASE.with_name("release-2")
MISREAD = sorted(RELEASE.parent.glob("release-1-misread/datasets/*"))


@cache
def recorded(name, release=RELEASE):
    return json.loads((release / f"{name}.json").read_text())


def assert_kept(found, name):
    """More may have been added."""
    expected = recorded(name)
    assert {key: found.get(key, "gone") for key in expected} == expected


@pytest.fixture(scope="module")
def data():
    return {path.name: daskload.open_dataset(path) for path in RELEASE.glob("datasets/*")}


@pytest.fixture(scope="module")
def epochs(data):
    return behaviour.epochs(data)


@pytest.fixture(scope="module")
def todays_checkpoints(epochs):
    return cache(lambda name: behaviour.checkpoints(*epochs[name]))


@pytest.fixture
def root(tmp_path):
    return relocated(RELEASE, tmp_path)


def relocated(folder, tmp_path):
    """A copy of a release's folder, as if it had been written where it now lies."""
    root, old = shutil.copytree(folder, tmp_path / "release"), (folder / "root.json").read_text()
    behaviour.set_times(root / "sources")
    for path in root.rglob("_manifest.json"):
        body = json.loads(path.read_text().replace(json.loads(old), str(root)))
        del body["crc32"]
        text = json.dumps(body, sort_keys=True, separators=(",", ":"))
        path.write_text(json.dumps(body | {"crc32": zlib.crc32(text.encode())}))
    return root


def test_json_fields(tmp_path):
    assert_kept(surface.json_fields(RELEASE / "sources/X.mtx", tmp_path), "json")


@pytest.mark.integration
def test_routes(client, tmp_path):
    assert_kept(surface.routes(client, RELEASE / "sources/X.mtx", tmp_path), "routes")


def test_layers_keep_their_state_dicts():
    assert behaviour.layers() == recorded("layers")


@pytest.mark.parametrize("name", recorded("contents"))
def test_datasets_open_whole(data, name):
    data[name].verify()
    assert behaviour.contents(data[name]) == recorded("contents")[name]


@pytest.mark.parametrize(
    ("name", "parent"), [("fitted", "float32"), ("hashed", "wide"), ("view", "tenx")]
)
def test_fitted_steps_apply_as_they_did(data, tmp_path, name, parent):
    rows = data[parent].select(data[name].row_ids)
    again = daskload.transform(rows, tmp_path, data[name].steps)
    for ours, theirs in zip(again.to_scipy(), data[name].to_scipy(), strict=True):
        if theirs is not None:
            # Processors differ in a logarithm's last bit, and 1 + log(x) can lie near 0.
            np.testing.assert_allclose(ours.toarray(), theirs.toarray(), 1e-6, 1e-6)
    assert again.feature_names == data[name].feature_names


def test_reruns_find_their_work_done(root):
    before = snapshot(root / "datasets")
    assert set(behaviour.jobs(root)) == set(recorded("contents"))
    assert snapshot(root / "datasets") == before


@pytest.mark.parametrize("folder", MISREAD, ids=lambda folder: folder.name)
def test_what_was_misread_still_opens(folder):
    dataset = daskload.open_dataset(folder)
    dataset.verify()
    assert dataset.row_ids.tolist() == sorted(pd.read_parquet(folder).row_id)


def assert_export_is_replaced(dataset, root, format):
    folder = root / "exports" / format
    with pytest.raises(daskload.DatasetError, match="already holds"):
        daskload.export(dataset, folder, format)
    daskload.export(dataset, folder, format, overwrite=True)
    daskload.export(dataset, root / "fresh", format)
    assert snapshot(folder) == snapshot(root / "fresh")


@pytest.mark.parametrize("format", behaviour.EXPORTS)
def test_exports_are_known_and_replaced(data, root, format):
    assert_export_is_replaced(data["csv"], root, format)


def test_a_report_is_replaced(data, root):
    result = CliRunner().invoke(main, ["report", data["csv"].url, str(root / "report.html")])
    assert result.exit_code == 0
    assert data["csv"].url in (root / "report.html").read_text()


def test_splits_and_weights(data):
    found = behaviour.splits(data)
    assert found == recorded("splits")


def test_splits_weights_and_epochs_over_millions_of_rows():
    assert behaviour.at_length(daskload.open_dataset(RELEASE / "long")) == recorded("at-length")


@pytest.mark.parametrize("shell", [Loader, daskload.batches])
@pytest.mark.parametrize("name", recorded("checkpoints"))
def test_checkpoints_resume_with_the_same_batches(epochs, todays_checkpoints, name, shell):
    case, ours = epochs[name], todays_checkpoints(name)
    for when, saved in recorded("checkpoints")[name].items():
        assert behaviour.after(saved["state"], shell, *case) == saved["after"], when
        assert behaviour.after(ours[when], shell, *case) == saved["after"], when


@pytest.mark.integration
@pytest.mark.parametrize("name", recorded("workers"))
def test_checkpoints_of_workers_resume(epochs, name):
    kind, _, n_workers = name.rpartition(" ")
    saved, case = recorded("workers")[name], epochs[kind]
    loader = behaviour.worker_loader(*case, int(n_workers), StatefulDataLoader)
    loader.load_state_dict(saved["state"])
    assert behaviour.seen(loader) == saved["after"]


@pytest.mark.integration
def test_a_pipelines_checkpoint_resumes(root):
    output = behaviour.train_distributed(root, epochs=2)
    assert "epoch 2:" in output
    assert "epoch 1:" not in output


class TestRelease2:
    @pytest.fixture(scope="class")
    @staticmethod
    def data():
        return release_2.opened(RELEASE_2)

    @pytest.fixture(scope="class")
    @staticmethod
    def epochs(data):
        return release_2.epochs(data)

    @pytest.fixture
    def root(self, tmp_path):
        return relocated(RELEASE_2, tmp_path)

    @pytest.mark.parametrize("name", recorded("contents", RELEASE_2))
    def test_datasets_open_whole(self, data, name):
        data[name].verify()
        assert release_2.contents(data[name]) == recorded("contents", RELEASE_2)[name]

    def test_reruns_find_their_work_done(self, root):
        before = snapshot(root / "datasets")
        assert set(release_2.jobs(root)) == {path.name for path in root.glob("datasets/*")}
        assert snapshot(root / "datasets") == before

    def test_splits_keep_their_rows(self, data):
        assert release_2.splits(data) == recorded("splits", RELEASE_2)

    @pytest.mark.parametrize("name", recorded("steps", RELEASE_2))
    def test_fitted_steps_apply_as_they_did(self, data, name):
        saved, parent = recorded("steps", RELEASE_2)[name], release_2.recipes()[name][0]
        found = release_2.after_steps(data[parent], steps.loads(saved["saved"]))
        assert found.keys() == saved["after"].keys()
        for key, expected in saved["after"].items():
            np.testing.assert_allclose(found[key], expected, 1e-6, 1e-6)

    @pytest.mark.parametrize(
        ("name", "file"),
        [
            ("fields", "events-1.parquet"),
            ("day-2", "events-2.parquet"),
            ("hashed", "events-3.parquet"),
            ("cells", "cells.h5ad"),
            ("csv", "visits.csv"),
        ],
    )
    def test_datasets_know_their_recipes(self, data, name, file, tmp_path):
        old, file = data[name], RELEASE_2 / "sources" / file
        new = daskload.convert(file, tmp_path, like=old)
        assert new.table().equals(old.table())
        read = {".parquet": pd.read_parquet, ".csv": pd.read_csv, ".h5ad": anndata.read_h5ad}
        batch = daskload.Encoder(old)(read[file.suffix](file))
        for found in new.to_scipy(), batch:
            for matrix, expected in zip(found, old.to_scipy(), strict=True):
                np.testing.assert_array_equal(matrix.toarray(), expected.toarray())

    def test_what_was_not_recorded_is_refused_or_warned_of(self, data, tmp_path, caplog):
        with pytest.raises(daskload.InputError, match="copy from an earlier release"):
            daskload.convert(
                RELEASE_2 / "sources/events-1.parquet", tmp_path, like=data["saved-days"]
            )
        with pytest.raises(daskload.DatasetError, match="does not record what it was before"):
            daskload.Encoder(data["tfidf-days"])
        assert len(daskload.mix([data["day-1"], data["tfidf-days"]])) > len(data["day-1"])
        assert "its steps are ['Tfidf'" in caplog.text
        logged = daskload.transform(data["day-1"], tmp_path, [steps.Log1p()])
        with pytest.raises(daskload.DatasetError, match=r"its steps are \['Log1p'\], not \[\]"):
            daskload.mix([data["tfidf-days"], data["day-1"], logged])

    def test_results_come_back_as_fields(self, root):
        cells = daskload.add_fields(root / "datasets/cells", root / "results")
        assert release_2.contents(cells) == recorded("results", RELEASE_2)

    def test_results_are_known_and_replaced(self, data, root):
        before = pd.read_parquet(root / "results")
        with pytest.raises(daskload.DatasetError, match="already holds"):
            release_2.write_results(root / "results", data["cells"])
        with daskload.ResultWriter(root / "results", data["cells"], overwrite=True) as out:
            out.add(before.row_id.to_numpy(), twice=2 * before.score.to_numpy())
        assert pd.read_parquet(root / "results").twice.tolist() == list(2 * before.score)

    @pytest.mark.parametrize("format", behaviour.EXPORTS)
    def test_exports_are_known_and_replaced(self, data, root, format):
        assert_export_is_replaced(data["hashed"], root, format)

    def test_a_model_and_its_optimizer_go_on(self):
        saved = recorded("training", RELEASE_2)
        model, optimizer = release_2.network()
        for part, state in zip((model, optimizer), release_2.decoded(saved["saved"]), strict=True):
            part.load_state_dict(state)
        found = release_2.take_a_step(model, optimizer)
        # That release did not save this one.
        assert found.pop("output.pos_weight") == [1, 2, 3, 4, 5, 6]
        torch.testing.assert_close(found, saved["after"], rtol=1e-6, atol=1e-6)

    @pytest.mark.parametrize("shell", [Loader, daskload.batches])
    @pytest.mark.parametrize("name", recorded("checkpoints", RELEASE_2))
    def test_checkpoints_resume_with_the_same_batches(self, epochs, name, shell):
        """With the buffer that was the default then, the following epoch is the same too."""
        dataset, keywords = epochs[name]
        keywords = {"buffer_bytes": 2**27} | keywords
        for when, saved in recorded("checkpoints", RELEASE_2)[name].items():
            assert behaviour.after(saved["state"], shell, dataset, keywords) == saved["after"], when

    @pytest.mark.parametrize("name", recorded("checkpoints", RELEASE_2))
    def test_an_unchanged_program_ends_its_epoch_as_it_would_have(self, epochs, name):
        dataset, keywords = epochs[name]
        then = {"buffer_bytes": 2**27} | keywords
        now = keywords | {"shuffle": keywords.get("shuffle", True) is True}
        state = recorded("checkpoints", RELEASE_2)[name]["within"]["state"]
        for rank in range(3):
            loaders = [
                Loader(dataset, 16, rank=rank, world_size=3, **each) for each in (then, now, now)
            ]
            loaders[0].load_state_dict(state)
            loaders[1].load_state_dict(state)
            loaders[2].load_state_dict(loaders[1].state_dict())  # as today's code saves it
            expected, *found = map(behaviour.seen, loaders)
            assert found == [expected, expected]

    @pytest.mark.integration
    @pytest.mark.parametrize("name", recorded("workers", RELEASE_2))
    def test_checkpoints_of_workers_resume(self, epochs, name):
        kind, _, n_workers = name.rpartition(" ")
        saved, case = recorded("workers", RELEASE_2)[name], epochs[kind]
        loader = behaviour.worker_loader(*case, int(n_workers), StatefulDataLoader)
        loader.load_state_dict(saved["state"])
        assert behaviour.seen(loader) == saved["after"]
