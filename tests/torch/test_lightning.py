"""The ordinary use of Lightning, in one process."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module

import lightning
import pytest
import torch
from helpers import flat, python, row_ids
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from daskload.torch import Loader, SparseIterableDataset, SparseLinear, sparse_bce_with_logits
from daskload.torch import trainer as trainer_module

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

EVERY_ROW = list(range(1000))


class Model(lightning.LightningModule):
    """Records the rows of each training step, and of each pass that evaluates."""

    def __init__(self):
        super().__init__()
        self.linear = SparseLinear(60, 12)
        self.trained, self.passes, self.dtypes = [], [], set()

    def loss(self, batch):
        floats = batch.feature_values, batch.label_values, batch.weights, batch.dense_labels()
        self.dtypes |= {tensor.dtype for tensor in floats}
        return sparse_bce_with_logits(self.linear(batch), batch)

    def training_step(self, batch):
        self.trained.append(batch.row_ids.tolist())
        return self.loss(batch)

    def validation_step(self, batch, index):
        self.passes += [[]] if index == 0 else []
        self.passes[-1] += batch.row_ids.tolist()
        self.log("loss", self.loss(batch), batch_size=len(batch))

    def test_step(self, batch, index):
        self.validation_step(batch, index)

    def predict_step(self, batch):
        return batch.row_ids, self.linear(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class InDoubles(Model):
    def on_train_end(self):
        assert self.dtypes == {torch.float64}


def trainer(*callbacks, **keywords):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=saves, **quiet | keywords
    )


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def epochs_of(dataset, n_epochs, batch_size=400):
    loader = Loader(dataset, batch_size)
    return [row_ids(loader) for _ in range(n_epochs)]


@pytest.mark.parametrize(("interval", "n_passes"), [(1.0, 2), (1, 6)])
def test_every_validation_covers_the_whole_set(dataset, interval, n_passes):
    model = Model()
    trainer(max_epochs=2, val_check_interval=interval).fit(
        model, Loader(dataset, 400), Loader(dataset, 200)
    )
    sanity_check, *passes = model.passes
    assert len(sanity_check) == 400
    assert list(map(sorted, passes)) == [EVERY_ROW] * n_passes
    assert model.trained == flat(epochs_of(dataset, 2))


@pytest.mark.parametrize("method", ["validate", "test"])
def test_a_pass_that_was_cut_short_does_not_shorten_the_next(dataset, source, method):
    model, loader = Model(), Loader(dataset, 200)
    trainer(max_epochs=2, limit_val_batches=3).fit(model, Loader(dataset, 400), loader)
    assert list(map(len, model.passes)) == [400, 600, 600]
    evaluate = getattr(trainer(), method)
    results = [evaluate(model, loader, verbose=False)[0]["loss"] for _ in range(2)]
    assert list(map(sorted, model.passes[3:])) == [EVERY_ROW] * 2
    features, labels = (torch.tensor(matrix.toarray()) for matrix in source[:2])
    logits = features @ model.linear.weight + model.linear.bias
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).item()
    assert results == pytest.approx([expected] * 2, rel=1e-5)


def test_predictions_cover_every_row(dataset, source):
    model, loader = Model(), Loader(dataset, 300)
    trainer(limit_predict_batches=1).predict(model, loader)
    rows, logits = map(torch.cat, zip(*trainer().predict(model, loader), strict=True))
    assert sorted(rows.tolist()) == EVERY_ROW
    features = torch.tensor(source.features[rows.numpy()].toarray())
    torch.testing.assert_close(logits, features @ model.linear.weight + model.linear.bias)


@pytest.mark.parametrize("in_dataloader", [False, True])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("64-true", torch.float64),
        ("32-true", torch.float32),
        ("bf16-true", torch.bfloat16),
        ("16-true", torch.float16),
        ("bf16-mixed", torch.float32),
    ],
)
def test_batches_come_in_the_trainers_precision(dataset, precision, dtype, in_dataloader):
    def make():
        if in_dataloader:
            return DataLoader(SparseIterableDataset(dataset, 500), None)
        return Loader(dataset, 500)

    model = Model()
    before = model.linear.bias.detach().clone()
    trainer(max_epochs=1, precision=precision).fit(model, make(), make())
    assert model.dtypes == {dtype}
    assert (model.linear.bias < before).all()  # most labels are absent
    assert next(iter(make())).to("cpu").feature_values.dtype == torch.float32


def moved_dtype(dataset):
    return next(iter(Loader(dataset, 500))).to("cpu").feature_values.dtype


def predicting(package, step):
    class Predictor(import_module(package).LightningModule):
        def predict_step(self, batch):
            return step(batch)

    return Predictor()


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_either_packages_trainer_is_followed_also_after_pickling(dataset, package):
    """ddp_spawn pickles it."""
    run = import_module(package).Trainer(accelerator="cpu", precision="64-true", barebones=True)
    model = predicting(package, lambda batch: batch.feature_values)
    (values,) = pickle.loads(pickle.dumps(run)).predict(model, Loader(dataset, 1000))
    assert values.dtype == torch.float64


def test_only_the_innermost_running_trainer_of_a_thread_counts(dataset):
    seen = []

    def inner_step(batch):
        seen.append(batch.feature_values.dtype)
        raise KeyError

    def outer_step(batch):
        inner = trainer(precision="bf16-true")
        with pytest.raises(KeyError):
            inner.predict(predicting("lightning", inner_step), Loader(dataset, 1000))
        seen.append(moved_dtype(dataset))
        with ThreadPoolExecutor(1) as other_thread:
            seen.append(other_thread.submit(moved_dtype, dataset).result())
        return 0

    outer = trainer(precision="64-true")
    outer.predict(predicting("lightning", outer_step), Loader(dataset, 1000))
    assert seen == [torch.bfloat16, torch.float64, torch.float32]
    assert moved_dtype(dataset) == torch.float32


def test_the_callback_leaves_nothing_in_a_checkpoint(dataset, tmp_path):
    run = trainer(max_steps=1)
    run.fit(Model(), Loader(dataset, 500))
    run.save_checkpoint(tmp_path / "last.ckpt")
    assert torch.load(tmp_path / "last.ckpt")["callbacks"] == {}


@pytest.mark.integration
def test_the_entry_point_imports_neither_daskload_nor_torch():
    script = "import sys, _daskload_lightning; print({'daskload', 'torch'} & set(sys.modules))"
    assert python("-c", script).stdout.strip() == "set()"


@pytest.mark.slow
def test_spawned_ranks_follow_their_trainer(dataset):
    run = trainer(max_epochs=1, precision="64-true", devices=2, strategy="ddp_spawn")
    run.fit(InDoubles(), Loader(dataset, 250))
    assert run.state.finished


@pytest.mark.parametrize("n_batches", [1, 2])
def test_overfitting_repeats_the_same_batches_also_after_a_resume(dataset, tmp_path, n_batches):
    def fit(*callbacks, path=None):
        model = Model()
        trainer(*callbacks, max_epochs=3, overfit_batches=n_batches).fit(
            model, Loader(dataset, 400), ckpt_path=path
        )
        return model.trained

    expected = epochs_of(dataset, 1)[0][:n_batches] * 3
    assert fit(saving(tmp_path, every_n_train_steps=1)) == expected
    assert fit(path=tmp_path / "3.ckpt") == expected[3:]


EVERY_STEP = {"every_n_train_steps": 1}
EPOCH_END, VALIDATION_END = ({"save_on_train_epoch_end": flag} for flag in (True, False))


@pytest.mark.parametrize("batch_size", [100, 450, 1000])
@pytest.mark.parametrize(
    ("when", "step"), [(EVERY_STEP, 2), (EVERY_STEP, 5), (EPOCH_END, 5), (VALIDATION_END, 5)]
)
def test_a_resume_with_other_steps_loses_no_row_and_no_validation(
    dataset, tmp_path, when, step, batch_size
):
    def fit(batch_size, *callbacks, path=None):
        model, run = Model(), trainer(*callbacks, max_epochs=2, num_sanity_val_steps=0)
        run.fit(model, Loader(dataset, batch_size), Loader(dataset, 1000), ckpt_path=path)
        return model

    seen = flat(fit(200, saving(tmp_path, **when)).trained[:step])
    resumed = fit(batch_size, path=tmp_path / f"{step}.ckpt")
    rows = seen + flat(resumed.trained)
    assert sorted(rows[:1000]) == sorted(rows[1000:]) == EVERY_ROW
    assert len(resumed.passes) == len(fit(200, path=tmp_path / f"{step}.ckpt").passes)


@pytest.mark.parametrize(
    ("limits", "validates", "when"),
    [
        ({"max_epochs": 2}, False, EVERY_STEP),
        ({"max_epochs": 2}, True, EVERY_STEP),
        ({"max_epochs": 3}, True, EPOCH_END),
        ({"max_epochs": 3}, True, VALIDATION_END),
        ({"max_epochs": 2, "val_check_interval": 2}, True, VALIDATION_END),
        ({"max_epochs": 2, "limit_train_batches": 2}, False, EVERY_STEP),
        ({"max_steps": 7}, False, EVERY_STEP),
        ({"max_steps": 9}, False, EPOCH_END),
        ({"max_steps": 9}, True, EPOCH_END),
        ({"max_steps": 9}, True, VALIDATION_END),
        ({"max_steps": 6, "limit_train_batches": 2}, False, EVERY_STEP),
        ({"max_steps": 6, "limit_train_batches": 2}, True, EPOCH_END),
    ],
    ids=str,
)
def test_a_resume_from_any_checkpoint_is_the_unbroken_run(
    dataset, tmp_path, limits, validates, when
):
    def fit(folder, path=None):
        torch.manual_seed(0)
        model, valid = Model(), Loader(dataset, 500) if validates else None
        trainer(saving(folder, **when), **limits).fit(
            model, Loader(dataset, 400), valid, ckpt_path=path
        )
        assert all(sorted(rows) == EVERY_ROW for rows in model.passes)
        return model

    unbroken = fit(tmp_path / "first")
    epochs = [epoch[: limits.get("limit_train_batches")] for epoch in epochs_of(dataset, 3)]
    assert unbroken.trained == flat(epochs[: limits.get("max_epochs")])[: limits.get("max_steps")]
    paths = sorted((tmp_path / "first").iterdir())
    assert len(paths) > 1
    for path in paths:
        model = fit(tmp_path / path.stem, path)
        assert model.trained == unbroken.trained[int(path.stem) :], path.stem
        assert torch.equal(model.linear.weight, unbroken.linear.weight)


@pytest.mark.parametrize("stops", [(1, 2, 4, 8), (3, 6, 7, 9)])
def test_a_run_that_max_steps_stops_again_and_again_loses_no_rows(dataset, tmp_path, stops):
    model, path = Model(), None
    for stop in stops:
        leg = trainer(max_steps=stop)
        leg.fit(model, Loader(dataset, 400), ckpt_path=path)
        leg.save_checkpoint(path := tmp_path / "last.ckpt")
    assert model.trained == flat(epochs_of(dataset, 3))[: stops[-1]]


def chosen_epochs(dataset, n_epochs):
    rows, batches = SparseIterableDataset(dataset, 400), []
    for epoch in range(n_epochs):
        rows.set_epoch(epoch)
        batches += row_ids(rows)
    return batches


@pytest.mark.integration
@pytest.mark.parametrize(
    ("kind", "keywords", "way"),
    [
        (DataLoader, {}, "unasked"),
        (DataLoader, {"num_workers": 1}, "unasked"),
        (DataLoader, {"num_workers": 1, "persistent_workers": True}, "unasked"),
        (DataLoader, {}, "made anew"),
        (DataLoader, {"num_workers": 1}, "made anew and set"),
        (DataLoader, {"num_workers": 1}, "set at its start"),
        (StatefulDataLoader, {}, "unasked"),
        (StatefulDataLoader, {"num_workers": 1}, "unasked"),
    ],
)
@pytest.mark.parametrize("when", [EPOCH_END, EVERY_STEP], ids=str)
def test_a_dataloader_follows_the_trainers_epochs_also_after_a_resume(
    dataset, tmp_path, kind, keywords, way, when
):
    class OnDataLoader(Model):
        def train_dataloader(self):
            self.rows = SparseIterableDataset(dataset, 400)
            if way == "made anew and set":
                self.rows.set_epoch(self.current_epoch)
            return kind(self.rows, None, **keywords)

        def on_train_epoch_start(self):
            if way == "set at its start":
                self.rows.set_epoch(self.current_epoch)

    def fit(*callbacks, path=None):
        model, reloads = OnDataLoader(), int(way.startswith("made anew"))
        run = trainer(*callbacks, max_epochs=3, reload_dataloaders_every_n_epochs=reloads)
        run.fit(model, ckpt_path=path)
        return model.trained

    expected = chosen_epochs(dataset, 3)
    assert fit(saving(tmp_path, **when)) == expected
    can_resume_within = kind is StatefulDataLoader and when is EVERY_STEP
    for step in (3, 4) if can_resume_within else (3,):
        assert fit(path=tmp_path / f"{step}.ckpt") == expected[step:]


def test_overfitting_repeats_a_dataloaders_batches(dataset):
    model, loader = Model(), DataLoader(SparseIterableDataset(dataset, 400), None)
    trainer(max_epochs=3, overfit_batches=2).fit(model, loader)
    assert model.trained == chosen_epochs(dataset, 1)[:2] * 3


@pytest.mark.parametrize("is_installed", [True, False])
@pytest.mark.parametrize("kind", [Loader, SparseIterableDataset])
def test_a_missing_entry_point_is_reported_once(dataset, monkeypatch, caplog, kind, is_installed):
    check = cache(trainer_module._warn_without_entry_point.__wrapped__)
    monkeypatch.setattr(trainer_module, "_warn_without_entry_point", check)
    if not is_installed:
        monkeypatch.setattr(trainer_module, "entry_points", lambda **_: [])
    kind(dataset, 10), kind(dataset, 10)
    assert caplog.text.count("not installed with its Lightning callback") == (not is_installed)
