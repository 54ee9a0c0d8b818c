"""A batch's groups: `group_offsets` and `by_group`."""

import copy
import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from queries import Queries, groups_in
from torch.nn.utils.rnn import pad_sequence

import daskload
from daskload.torch import FeatureDropout, Loader, MixUp, SparseBatch


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Queries.made_up(seed=0).convert(tmp_path_factory.mktemp("queries"))


@pytest.fixture
def batch(stored, device):
    return next(iter(Loader(stored, 9, groups="query", device=device)))


def padded_by_torch(batch, tensor):
    return pad_sequence(tensor.split(batch.group_offsets.diff().tolist()), batch_first=True)


@pytest.mark.parametrize("shape", [(), (3,), (2, 0), (2, 2)])
def test_values_and_gradients_are_those_of_pad_sequence(batch, shape):
    tensor = torch.rand(len(batch), *shape, device=batch.device, requires_grad=True)
    (values, mask), expected = batch.by_group(tensor), padded_by_torch(batch, tensor)
    assert torch.equal(values, expected)
    assert torch.equal(mask, padded_by_torch(batch, torch.ones_like(batch.weights, dtype=bool)))
    above = torch.rand_like(values)
    assert torch.equal(*(torch.autograd.grad(y, tensor, above)[0] for y in (values, expected)))


def saved_and_loaded(batch):
    torch.save(batch, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda batch: batch.to(torch.float16),
        lambda batch: batch.to("cpu", copy=True),
        lambda batch: batch.replace(features=batch.dense_features()),
        lambda batch: pickle.loads(pickle.dumps(batch)),
        lambda batch: pickle.loads(pickle.dumps(batch.to(torch.float64))),
        copy.deepcopy,
        saved_and_loaded,
        FeatureDropout(),
        MixUp(),
    ],
)
def test_groups_stay_with_a_batch(batch, change):
    changed = change(batch)
    assert (changed.group_offsets.dtype, changed.group_offsets.device) == (
        torch.int64,
        changed.device,
    )
    assert groups_in([changed]) == groups_in([batch])
    assert torch.equal(
        changed.by_group(batch.row_ids)[0].cpu(), padded_by_torch(batch, batch.row_ids)
    )


def test_from_scipy_keeps_groups_and_checks_them(stored):
    plain = next(iter(daskload.batches(stored, 9, groups="query")))
    assert groups_in([SparseBatch.from_scipy(plain)]) == groups_in([plain])
    for wrong in plain.group_offsets[:-1], plain.group_offsets[::-1], []:
        with pytest.raises(ValueError, match="group_offsets must rise from 0"):
            SparseBatch.from_scipy(replace(plain, group_offsets=wrong))


def test_mixup_blends_only_within_a_group(batch):
    owners = torch.repeat_interleave(batch.group_offsets.diff())
    marked = batch.replace(features=torch.eye(len(batch), device=batch.device))
    takers, givers = MixUp(alpha=5)(marked).dense_features().nonzero().T
    assert torch.equal(owners[takers], owners[givers])
    assert (takers != givers).any()


def test_the_host_never_waits(gpus, stored):
    on_cpu = next(iter(Loader(stored, 9, groups="query")))
    loaded = next(iter(Loader(stored, 9, groups="query", device="cuda")))
    for batch in loaded, on_cpu.pin_memory().to("cuda"):
        found = [batch.by_group(each)[0] for each in (batch.fields["grade"], batch.row_ids)]
        assert not gpus.host_waits
        assert batch.group_offsets.device == found[1].device == batch.device
        assert torch.equal(found[0].cpu(), padded_by_torch(on_cpu, on_cpu.fields["grade"]))
        gpus.host_waits.clear()


@pytest.mark.slow
def test_a_compiled_function_takes_batches_of_any_groups(stored):
    def total(batch):
        return batch.by_group(batch.fields["grade"])[0].sum(1)

    compiled = torch.compile(total, backend="eager")
    for batch in Loader(stored, 30, groups="query"):
        assert torch.equal(compiled(batch), total(batch))


def test_groups_are_among_a_batchs_leaves(batch):
    from torch.utils._pytree import tree_map

    assert groups_in([tree_map(torch.clone, batch)]) == groups_in([batch])


def test_what_by_group_cannot_take_is_refused(batch, stored):
    with pytest.raises(ValueError, match=f"the batch's {len(batch)} rows"):
        batch.by_group(torch.ones(2))
    for wrong in batch.features, np.ones(len(batch)):
        with pytest.raises(TypeError, match="dense tensor"):
            batch.by_group(wrong)
    plain = next(iter(Loader(stored, 9)))
    assert plain.group_offsets is None
    with pytest.raises(ValueError, match="groups="):
        plain.by_group(plain.row_ids)
