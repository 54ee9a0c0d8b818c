"""Fitting, statistics and added fields, with many samples, fields and members."""

from pathlib import Path

import numpy as np
import scipy.sparse as sp

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case
from daskload import steps

N_GENES = 36_000
N_ROWS = 1000


def _members(n_members: int, folder: Path) -> daskload.Dataset:
    rows = np.ones((N_ROWS, 4))
    return daskload.concat([daskload.convert(rows, folder / str(n)) for n in range(n_members)])


def _columns(n_fields: int) -> dict[str, np.ndarray]:
    return {f"f{number}": np.full(N_ROWS, number) for number in range(n_fields)}


@case("HighlyVariable(by=), by samples of 20 cells and 36,000 genes", size=200)
def variable_genes(size: int, folder: Path) -> Work:
    rng, n_cells, genes_in_a_cell = np.random.default_rng(0), 20 * size, 200
    rows = np.repeat(np.arange(n_cells), genes_in_a_cell)
    genes = rng.integers(N_GENES, size=len(rows))
    counts = sp.csr_array((1.0 + rng.poisson(1, len(rows)), (rows, genes)), (n_cells, N_GENES))
    cells = daskload.convert(counts, folder)
    cells = daskload.add_fields(cells, {"sample": np.arange(n_cells) % size})
    recipe = [steps.Normalize(total=1e4), steps.Log1p(), steps.HighlyVariable(2000, by="sample")]

    def work() -> None:
        kept = steps.apply(steps.fit(cells, recipe), counts[:1])
        harness.require_equal("genes", kept.shape[1], 2000)

    return work


@case("add_fields, by the number of fields", size=200)
def adding_fields(size: int, folder: Path) -> Work:
    dataset, table = daskload.convert(np.ones((N_ROWS, 4)), folder), _columns(size)
    return lambda: harness.require_equal(
        "fields", len(daskload.add_fields(dataset, table).fields), size
    )


@case("add_fields of a shuffled table, by the number of members", size=60)
def adding_to_members(size: int, folder: Path) -> Work:
    whole = _members(size, folder)
    ids = np.random.default_rng(0).permutation(len(whole))

    def work() -> None:
        added = daskload.add_fields(whole, {"row_id": ids, "again": ids}).table()
        harness.require_equal("ids", added["again"].equals(added["row_id"]), True)

    return work


@case("stats(by=), by the number of fields", size=200)
def stats_beside_fields(size: int, folder: Path) -> Work:
    dataset = daskload.add_fields(daskload.convert(np.ones((N_ROWS, 4)), folder), _columns(size))
    return lambda: harness.require_equal("rows", daskload.stats(dataset, by="f1")[1].n_rows, N_ROWS)


@case("stats, by the number of members", size=60)
def stats_of_members(size: int, folder: Path) -> Work:
    whole = _members(size, folder)
    return lambda: harness.require_equal("rows", daskload.stats(whole).n_rows, size * N_ROWS)
