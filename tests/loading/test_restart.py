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


def test_false_goes_on_where_a_loop_was_left(make):
    whole, loader = row_ids(make()), make(restart=False)
    assert [row_ids(islice(loader, 4)) for _ in range(3)] == [whole[:4], whole[4:8], whole[8:]]
    assert loader.epoch == 1


@pytest.mark.parametrize("n_batches", [1, 4, 9, 10])
def test_the_loop_after_one_that_was_left_is_the_whole_next_epoch(make, n_batches):
    unbroken, loader = make(), make()
    epochs = [row_ids(unbroken) for _ in range(4)]
    for epoch in (0, 1):
        assert row_ids(islice(loader, n_batches)) == epochs[epoch][:n_batches]
    assert [row_ids(loader), row_ids(loader)] == epochs[2:]


def test_a_state_after_a_break_has_the_place_and_only_loading_it_continues(make):
    unbroken, loader, resumed = make(), make(), make()
    first, second = row_ids(unbroken), row_ids(unbroken)
    for step, _ in enumerate(loader):
        if step == 2:
            break
    state = loader.state_dict()
    assert row_ids(loader) == second
    for each in (loader, resumed):
        each.load_state_dict(state)
        assert row_ids(islice(each, 2)) == first[3:5]
        assert row_ids(each) == second
