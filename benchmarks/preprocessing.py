"""On W1: TF-IDF with L2 against scikit-learn in memory, a stratified split, and each export."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from scipy.sparse import save_npz
from sklearn.feature_extraction.text import TfidfTransformer

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.workloads import WORKLOADS, Files


def tfidf(function: str, sources: list[Path], expected_row_sums: np.ndarray, check: bool) -> Run:
    (dest := sources[0].parent / "weighted").mkdir()
    harness.warm(
        [file for path in sources for file in (path.iterdir() if path.is_dir() else [path])]
    )
    result = harness.run("converters", function, *sources, dest)
    for batch in pq.read_table(dest).to_batches() if check else ():
        lists = batch["feature_values"]
        sums = np.add.reduceat(
            np.asarray(lists.flatten(), float),
            np.asarray(lists.offsets)[:-1] - lists.offsets[0].as_py(),
        )
        harness.require_equal(
            function, np.allclose(sums, expected_row_sums[batch["row_id"]], 1e-5), True
        )
    shutil.rmtree(dest)
    return result


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
        matrices, saved = files.workload.generate(), [files.folder / f"{name}.npz" for name in "XY"]
        for path, matrix in zip(saved, matrices, strict=True):
            save_npz(path, matrix, compressed=False)  # the quickest to load
        expected = np.asarray(TfidfTransformer().fit_transform(matrices[0]).sum(axis=1)).ravel()
        contestants = {
            "daskload": partial(tfidf, "daskload_tfidf", [files.dataset()], expected),
            "scikit-learn": partial(tfidf, "sklearn_tfidf", saved, expected),
        }
        harness.print_table("TF-IDF", harness.in_turn(contestants, args.rounds), "seconds", ".2f")
        splits = {
            "split(stratify=True)": lambda _: harness.run("converters", "stratify", files.dataset())
        }
        harness.print_table(
            "A stratified split", harness.in_turn(splits, args.rounds), "seconds", ".2f"
        )
        print()
        for format in ("mtx", "svmlight", "xc", "zarr", "webdataset", "tfrecord"):
            result = harness.run(
                "converters", "export", files.dataset(), dest := files.folder / format, format
            )
            shutil.rmtree(dest)
            print(
                f"Export as {format}: {result['seconds']:.1f} s, "
                f"peak {result['peak_bytes'] / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    main()
