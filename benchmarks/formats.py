"""Other kinds of text against their usual readers: 17 digits, gzip and svmlight, all of W1."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
from isal import igzip
from sklearn.datasets import dump_svmlight_file

from benchmarks import harness
from benchmarks.harness import Run
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums, write_mtx


def convert(files: Files, path: Path, n_matrices: int, check: bool) -> Run:
    harness.warm([path])
    result = harness.run(
        "converters", "daskload_convert", path, "", dest := files.folder / "converted"
    )
    if check:
        harness.require_equal(
            "daskload", parquet_checksums(dest), files.answer["checksums"][:n_matrices]
        )
    shutil.rmtree(dest)
    return result


def read(files: Files, function: str, path: Path, check: bool) -> Run:
    harness.warm([path])
    result = harness.run("converters", function, path)
    harness.require_equal(function, result["n_entries"], files.answer["n_entries"][0])
    return result


def parse(reader: str, path: Path, bits: int, check: bool) -> Run:
    harness.warm([path])
    result = harness.run("converters", "parse_only", reader, path, one_core=True)
    harness.require_equal(reader, result["bits"], bits)
    return result


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
        features, labels = files.workload.generate()

        long, precise = files.folder / "long.mtx", features.astype(np.float64)
        precise.data = np.random.default_rng(0).standard_normal(precise.nnz)
        write_mtx(long, precise, precision=17)
        bits = int(precise.data.view(np.uint64).sum())
        contestants = {name: partial(parse, name, long, bits) for name in ("daskload", "mmread")}
        results = harness.in_turn(contestants, args.rounds)
        harness.print_table("Parsing 17 digits, on one core", results, "parse_seconds", ".2f")
        long.unlink()

        zipped, svmlight = files.folder / "X.mtx.gz", files.folder / "X.svm"
        with files.mtx()[0].open("rb") as plain, igzip.open(zipped, "wb") as file:
            shutil.copyfileobj(plain, file)
        dump_svmlight_file(features, labels, str(svmlight), zero_based=False, multilabel=True)
        for path, n_matrices, peer in ((zipped, 1, "mmread"), (svmlight, 2, "load_svmlight")):
            contestants = {
                "daskload, whole conversion": partial(convert, files, path, n_matrices),
                f"{peer} alone": partial(read, files, peer, path),
            }
            harness.print_table(
                path.name, harness.in_turn(contestants, args.rounds), "seconds", ".2f"
            )
            path.unlink()


if __name__ == "__main__":
    main()
