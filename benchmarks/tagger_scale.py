"""The peak memory of `daskload train` for an epoch of 74 million rows, and of a tenth of that.

A row has two of 3,200 labels, and ten of 100,000 features, of which six go with its labels.
It needs about 25 GB of disk.
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from benchmarks.contestant import enter, memory

_ROWS, _BLOCK_ROWS = 74_000_000, 1_000_000
_LABELS, _FEATURES, _FEATURES_A_LABEL = 3200, 100_000, 400


def _matrix(columns: Any, width: int) -> Any:
    from scipy.sparse import csr_array

    offsets = np.arange(len(columns) + 1, dtype=np.int32) * columns.shape[1]
    ones = np.ones(columns.size, np.float32)
    matrix = csr_array((ones, np.sort(columns).ravel(), offsets), shape=(len(columns), width))
    matrix.sum_duplicates()
    return matrix


def generate(n_rows: str, dest: str) -> None:
    from scipy.sparse import save_npz

    import daskload

    rng, blocks = np.random.default_rng(0), Path(f"{dest}-blocks")
    blocks.mkdir(exist_ok=True)

    def skewed(n_values: int, *shape: int) -> Any:
        return (n_values * rng.random(shape, np.float32) ** 2).astype(np.int32)

    telling = skewed(_FEATURES, _LABELS, _FEATURES_A_LABEL)
    for first in range(0, int(n_rows), _BLOCK_ROWS):
        n_own = min(_BLOCK_ROWS, int(n_rows) - first)
        labels = skewed(_LABELS, n_own, 2)
        told = telling[labels.repeat(3, axis=1), skewed(_FEATURES_A_LABEL, n_own, 6)]
        features = np.hstack([told, skewed(_FEATURES, n_own, 4)])
        save_npz(blocks / f"X-{first}.npz", _matrix(features, _FEATURES), compressed=False)
        save_npz(blocks / f"Y-{first}.npz", _matrix(labels, _LABELS).sign(), compressed=False)
    daskload.convert(blocks / "X-*.npz", dest, labels=blocks / "Y-*.npz")
    shutil.rmtree(blocks)


def train(dataset: str, model: str) -> dict[str, Any]:
    import daskload
    from daskload.cli.main import main
    from daskload.torch import Tagger

    main(["train", dataset, model, "--epochs", "1", "--overwrite"], standalone_mode=False)
    report = {"peak_bytes": memory("VmHWM")}
    some = daskload.open_dataset(dataset).select(np.arange(1000))
    return report | {"precision": Tagger.load(model).evaluate(some)["precision@1"]}


def main() -> None:
    with harness.arguments(__doc__) as args:
        peaks = []
        for n_rows in round(_ROWS * args.scale / 10), round(_ROWS * args.scale):
            dataset = args.folder / f"rows-{n_rows}"
            if not dataset.exists():
                harness.run("tagger_scale", "generate", n_rows, dataset)
            run = harness.run("tagger_scale", "train", dataset, args.folder / "model.bin")
            peaks.append(run["peak_bytes"])
            print(
                f"{n_rows:,} rows: {run['seconds']:,.0f} s, peak {peaks[-1] / 1e6:,.0f} MB, "
                f"precision@1 {100 * run['precision']:.1f} on 1,000 of them",
                flush=True,
            )
        print(f"The smaller peak is {peaks[0] / peaks[1]:.2f} of the larger.")


if __name__ == "__main__":
    if sys.argv[1:2] and not sys.argv[1].startswith("-"):
        enter({"generate": generate, "train": train})
    else:
        main()
