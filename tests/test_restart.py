"""`restart=`: what a loop gives after an earlier one."""

import warnings
from itertools import islice

import pytest
from helpers import row_ids

import daskload
from daskload.torch import Loader


@pytest.fixture(params=[Loader, daskload.batches])
def make(request, any_dataset):
    with warnings.catch_warnings(action="error"):
        yield lambda **keywords: request.param(any_dataset, 100, **keywords)


def test_every_loop_is_the_same_whole_pass_until_set_epoch(make):
    loader, plain = make(restart=True), make()
    first, second = row_ids(plain), row_ids(plain)
    next(iter(loader))
    assert [row_ids(loader), row_ids(loader), loader.epoch] == [first, first, 0]
    loader.set_epoch(1)
    assert row_ids(islice(loader, 3)) == second[:3]
    assert row_ids(loader) == second


@pytest.mark.parametrize("n_batches", [2, None])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_a_loaded_position_is_for_the_first_loop(make, n_batches, sets_epoch):
    saved, loader = make(restart=True), make(restart=True)
    saved.set_epoch(4)
    whole = row_ids(saved)
    list(islice(saved, 3))
    loader.load_state_dict(saved.state_dict())
    for expected in (whole[3:][:n_batches], whole[:n_batches]):
        loader.set_epoch(4) if sets_epoch else None
        assert row_ids(islice(loader, n_batches)) == expected


def test_false_goes_on_in_silence_and_unset_warns_once(make):
    whole, silent, unset = row_ids(make()), make(restart=False), make()
    assert [row_ids(islice(silent, 4)) for _ in range(2)] == [whole[:4], whole[4:8]]
    next(iter(unset))
    with pytest.warns(UserWarning, match="restart=True") as caught:
        assert row_ids(islice(unset, 2)) + row_ids(unset) == whole[1:]
    assert (len(caught), unset.epoch) == (1, 1)
    assert "daskload/stream" not in caught[0].filename


def test_no_warning_after_set_epoch_or_a_loaded_position(make):
    loader = make()
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert len(row_ids(islice(loader, 2))) == 2
    loader.set_epoch(1)
    assert len(row_ids(loader)) == len(row_ids(loader)) == 10
