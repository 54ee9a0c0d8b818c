"""Fields from CSV files with very many columns."""

from pathlib import Path

import numpy as np

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case

_N_ROWS = 20


@case("convert, by the CSV columns in a vector", size=20_000)
def vector(size: int, folder: Path) -> Work:
    values = np.random.default_rng(0).integers(1000, size=(_N_ROWS, size + 1)) / 8
    names = [f"c{number}" for number in range(size + 1)]
    path = folder / "wide.csv"
    np.savetxt(path, values, "%g", delimiter=",", header=",".join(names), comments="")

    def work() -> None:
        dataset = daskload.convert(path, folder / "out", fields={"v": names[1:]}, overwrite=True)
        found = dataset.table("v")["v"].combine_chunks().flatten().to_numpy()
        harness.require_equal("the vectors' sum", found.sum(), values[:, 1:].sum())

    return work
