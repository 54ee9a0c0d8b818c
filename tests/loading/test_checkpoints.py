"""States: which datasets take them, and their way through torch's checkpoints and Accelerate."""

import json
from itertools import islice

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, SMALL, flat, row_ids
from released import behaviour
from torchdata.stateful_dataloader import StatefulDataLoader

import daskload
from daskload.torch import Loader, SparseIterableDataset, SparseLinear

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

RELEASE = ROOT / "tests/fixtures/release-1"


def stateful(dataset, batch_size):
    return StatefulDataLoader(SparseIterableDataset(dataset, batch_size), batch_size=None)


SHELLS = pytest.mark.parametrize("shell", [Loader, daskload.batches, stateful])


def interrupted(loader, n_steps=3):
    """The state after some steps, and the batches that followed."""
    batches = iter(loader)
    list(islice(batches, n_steps))
    return loader.state_dict(), row_ids(batches)


def resumed(loader, state):
    loader.load_state_dict(state)
    return row_ids(loader)


@SHELLS
@pytest.mark.parametrize(
    "rows_of",
    [lambda whole: whole, lambda whole: daskload.mix(whole.split([0.6, 0.4]), [1, 3])],
    ids=["whole", "mixed views"],
)
def test_a_state_loads_on_the_same_source_converted_again(
    dataset, source, tmp_path, shell, rows_of
):
    state, rest = interrupted(shell(rows_of(dataset), 100))
    again = source.convert(tmp_path, range_bytes=7000)
    assert resumed(shell(rows_of(again), 100), state) == rest


@SHELLS
def test_a_state_is_refused_by_other_rows_or_row_groups(dataset, source, tmp_path, shell):
    state, _ = interrupted(shell(dataset, 100))
    edited = source.features.copy()
    edited.data[-1] += 1
    others = [
        (source.convert(tmp_path / "groups", row_group_bytes=3000), "row_group_bytes"),
        (source.convert(tmp_path / "order", seed=1), "same source, seed"),
        (daskload.convert(edited, tmp_path / "value", labels=source.labels, **SMALL), "values"),
        (daskload.convert(source.features, tmp_path / "unlabelled", **SMALL), "other rows"),
    ]
    for other, cure in others:
        with pytest.raises(ValueError, match=rf"saved with dataset.*{cure}.*set_epoch\(0\)"):
            resumed(shell(other, 100), state)


@pytest.fixture
def released():
    """A dataset of the release, and what was recorded of its plain epochs."""
    recorded = json.loads((RELEASE / "checkpoints.json").read_text())["plain"]
    return daskload.open_dataset(RELEASE / "datasets/float32"), recorded


def test_a_state_that_has_only_an_id_is_refused_by_another_dataset(released):
    other = daskload.open_dataset(RELEASE / "datasets/scaled")
    with pytest.raises(ValueError, match="saved with dataset"):
        Loader(other, 16).load_state_dict(released[1]["within"]["state"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"progress": "{"}, "damaged"),
        ({"progress": {}}, "damaged"),
        ({"dataset": "["}, "damaged"),
        ({"version": 9}, "Upgrade"),
    ],
)
def test_a_damaged_or_newer_state_is_refused(dataset, change, message):
    loader = Loader(dataset, 100)
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(loader.state_dict() | change)


@pytest.mark.parametrize("shell", [Loader, daskload.batches])
def test_torchs_checkpoint_of_any_step_loads_at_any_other(dataset, tmp_path, shell):
    def make(world_size=3):
        return shell(dataset, 100, rank=0, world_size=world_size)

    loader, batches = make(), []
    dcp.save({"loader": loader}, checkpoint_id=tmp_path / "0")
    for _ in range(2):
        for batch in loader:
            batches.append(batch.row_ids.tolist())
            dcp.save({"loader": loader}, checkpoint_id=tmp_path / str(len(batches)))
    for step in range(len(batches)):
        elsewhere = make(world_size=5)  # so its state has more intervals
        next(iter(elsewhere))
        used = make()
        used.load_state_dict(elsewhere.state_dict())
        for target in (make(), used):
            dcp.load({"loader": target}, checkpoint_id=tmp_path / str(step))
            assert flat(row_ids(target) for _ in range(target.epoch, 2)) == batches[step:]


def test_torchs_checkpoint_of_a_released_state_loads(released, tmp_path):
    dataset, recorded = released
    dcp.save({"loader": recorded["start"]["state"]}, checkpoint_id=tmp_path)
    loader = Loader(dataset, 16)
    dcp.load({"loader": loader}, checkpoint_id=tmp_path)
    after = behaviour.after(loader.state_dict(), Loader, dataset, {"buffer_bytes": 5000})
    assert after == recorded["start"]["after"]


@pytest.mark.integration
@pytest.mark.parametrize("workers", [0, 2])
def test_torchs_checkpoint_holds_a_stateful_dataloader(dataset, tmp_path, workers):
    def make():
        return StatefulDataLoader(SparseIterableDataset(dataset, 100), None, num_workers=workers)

    loader, fresh = make(), make()
    list(islice(batches := iter(loader), 3))
    dcp.save({"loader": loader}, checkpoint_id=tmp_path)
    dcp.load({"loader": fresh}, checkpoint_id=tmp_path)
    assert row_ids(fresh) == row_ids(batches)


@pytest.mark.parametrize("way", ["load", "skip", "both"])
def test_accelerate_resumes_from_any_step(dataset, tmp_path, way):
    from accelerate import Accelerator, skip_first_batches

    def make():
        accelerator, model = Accelerator(cpu=True), SparseLinear(60, 1)
        loader = Loader(dataset, 300, drop_last=True, device=accelerator.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        assert accelerator.prepare(model, optimizer, loader)[2] is loader
        accelerator.register_for_checkpointing(loader)
        return accelerator, loader

    (accelerator, loader), batches = make(), []
    for _ in range(2):
        for batch in loader:
            batches.append(batch.row_ids.tolist())
            accelerator.save_state(tmp_path / str(len(batches)))
    for step in range(1, len(batches)):
        (accelerator, loader), (epoch, n_done) = make(), divmod(step, len(loader))
        if way == "skip":
            loader.set_epoch(epoch)
        else:
            accelerator.load_state(tmp_path / str(step))
        first = loader if way == "load" else skip_first_batches(loader, n_done)
        seen = row_ids(first)
        assert way == "load" or len(first) == len(seen)
        assert seen + flat(row_ids(loader) for _ in range(epoch + 1, 2)) == batches[step:]
