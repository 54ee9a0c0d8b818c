"""The loading promises, on the arithmetic alone."""

from itertools import pairwise

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from daskload.loading.plan import EpochPlan, Order, RankSchedule, Runs, WindowPlan

ROWS = st.integers(0, 300) | st.integers(0, 74_000_000)
WORLDS = st.integers(1, 5) | st.integers(1, 512)
BATCHES = st.integers(1, 9) | st.integers(1, 5000)


def assert_tile(intervals, n_rows):
    ordered = sorted(filter(None, intervals), key=lambda each: each.start)
    assert [0, *(each.stop for each in ordered)] == [*(each.start for each in ordered), n_rows]


def last_sizes(deal, rank):
    return list(deal.batch_sizes(rank, range(deal.n_steps)[-3:]))


@given(ROWS, WORLDS, BATCHES)
@example(74_000_000, 512, 1024)
def test_every_row_once_in_equally_many_steps(n_rows, world_size, batch_size):
    deal = RankSchedule([range(n_rows)], world_size, batch_size, drop_last=False)
    assert deal.n_steps == -(-n_rows // (world_size * batch_size))
    assert_tile(
        [i for r in range(world_size) for i in deal.intervals(r, range(deal.n_steps))], n_rows
    )
    tails = [last_sizes(deal, rank) for rank in range(world_size)]
    for sizes in filter(None, tails):
        assert sizes[:-2] in ([], [batch_size])
        assert max(sizes) <= batch_size
        assert max(sizes[-2:]) - min(sizes[-2:]) <= 1
    assert deal.has_empty_batch == any(0 in sizes for sizes in tails)
    assert deal.has_empty_batch == (n_rows < world_size * deal.n_steps)


@given(ROWS, WORLDS, BATCHES)
def test_drop_last_gives_full_batches_and_drops_less_than_a_step(n_rows, world_size, batch_size):
    deal = RankSchedule([range(n_rows)], world_size, batch_size, drop_last=True)
    given = [i for rank in range(world_size) for i in deal.intervals(rank, range(deal.n_steps))]
    assert (
        sum(map(len, given))
        == deal.n_steps * world_size * batch_size
        > n_rows - world_size * batch_size
    )
    assert_tile(given + deal.after(deal.n_steps), n_rows)


@given(ROWS, st.lists(st.tuples(WORLDS, BATCHES, st.booleans()), min_size=1, max_size=4), st.data())
def test_resuming_again_and_again(n_rows, sizes, data):
    remaining, seen = [range(n_rows)], []
    for world_size, batch_size, drop_last in sizes:
        deal = RankSchedule(remaining, world_size, batch_size, drop_last=drop_last)
        n_left = data.draw(st.integers(0, min(deal.n_steps, 3)) | st.integers(0, deal.n_steps))
        done, left = range(deal.n_steps - n_left), range(deal.n_steps - n_left, deal.n_steps)
        seen += [i for rank in range(world_size) for i in deal.intervals(rank, done)]
        remaining = deal.after(len(done))
        assert_tile(seen + remaining, n_rows)
        again = RankSchedule(remaining, world_size, batch_size, drop_last=drop_last)
        assert again.n_steps == n_left
        for rank in {0, world_size // 2, world_size - 1}:
            assert last_sizes(again, rank) == list(deal.batch_sizes(rank, left[-3:]))
            for step in (*range(n_left)[:2], *range(n_left)[-2:]):
                one, same = (
                    again.intervals(rank, range(step, step + 1)),
                    deal.intervals(rank, left[step:][:1]),
                )
                assert [p for i in one for p in i] == [p for i in same for p in i]


@settings(max_examples=60)
@given(st.integers(1, 2000), WORLDS, st.integers(1, 2**28), st.booleans(), st.integers(0, 99))
@example(2000, 512, 2**27, True, 0)
def test_windows_hold_each_groups_rows_once_within_the_buffer(
    n_groups, world_size, buffer, shuffle, seed
):
    rng = np.random.default_rng(seed)
    group_rows = rng.integers(0, rng.choice([3, 74_000]) if seed else 74_000, n_groups)
    group_bytes = group_rows * 100
    plan = EpochPlan(
        group_rows, group_bytes, Order(shuffle, seed, 0, world_size, WindowPlan(buffer))
    )
    windows = [window for rank in range(world_size) for window in plan.windows(rank)]
    assert_tile([window.places for window in windows], group_rows.sum())
    pieces = [[] for _ in range(n_groups)]
    for window in windows:
        assert sum(len(piece.rows) for piece in window.slices) == len(window.places)
        assert len(window.slices) == 1 or sum(group_bytes[p.group] for p in window.slices) <= buffer
        for group, rows in window.slices:
            pieces[group].append(rows)
    for own, n_rows in zip(pieces, group_rows, strict=True):
        assert_tile(own, n_rows)
    assert sum(map(len, pieces)) < n_groups + world_size  # only a shard's edge reads a group twice
    visited = [
        range(w.places.start + p.start, w.places.start + p.stop)
        for w, p in plan.spans([range(group_rows.sum())])
    ]
    assert visited == [window.places for window in windows]
    assert all(a.stop == b.start for a, b in pairwise(visited))


@given(
    st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), max_size=12),
    st.integers(1, 5),
    st.integers(1, 4),
    st.integers(0, 9),
)
def test_a_shard_reads_runs_forwards_and_few_at_a_time(runs, n_shards, n_lanes, epoch):
    rows = np.array([n for run in runs for n in run], int)
    numbers = np.repeat(np.arange(len(runs)), list(map(len, runs)) or 0)
    order = Order(True, 0, epoch, n_shards, WindowPlan(100 * n_lanes))
    plan, firsts, seen = (
        EpochPlan(rows, 20 * rows, order, None, Runs(numbers, 100)),
        np.cumsum(rows) - rows,
        [],
    )
    for number in range(n_shards):
        parts = [part for window in plan.windows(number) for part in window.slices]
        seen += [firsts[part.group] + row for part in parts for row in part.rows]
        groups = np.array([part.group for part in parts], int)
        turns = [np.flatnonzero(numbers[groups] == run) for run in set(numbers[groups])]
        assert all((np.diff(groups[each]) > 0).all() for each in turns)
        assert all(sum(t[0] <= n < t[-1] for t in turns) <= n_lanes for n in range(len(groups)))
    assert sorted(seen) == list(range(rows.sum()))
