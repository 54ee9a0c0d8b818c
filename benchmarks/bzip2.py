"""Converting one svmlight file in bzip2, as LIBSVM's data sets come: a quarter of W1.

With `--against FOLDER`, another checkout of daskload converts it too.
"""

import bz2
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path

from sklearn.datasets import dump_svmlight_file

from benchmarks import harness
from benchmarks.harness import Results, Run
from benchmarks.workloads import WORKLOADS, Files, parquet_checksums

OTHER = "the other checkout"


def _write(files: Files) -> Path:
    if not (path := files.folder / "X.svm.bz2").exists():
        with bz2.open(unfinished := path.with_suffix(".tmp"), "wb") as file:
            dump_svmlight_file(*files.workload.generate(), file, zero_based=False, multilabel=True)
        unfinished.rename(path)
    return path


def _convert(files: Files, path: Path, checkout: Path, check: bool) -> Run:
    harness.warm([path])
    dest = files.folder / "converted"
    result = harness.run("converters", "daskload_convert", path, "", dest, checkout=checkout)
    if check:
        harness.require_equal(str(checkout), parquet_checksums(dest), files.answer["checksums"])
    shutil.rmtree(dest)
    return result


def measure(args: Namespace) -> Results:
    files = Files(WORKLOADS["W1"].scaled(args.scale / 4), args.folder)
    path = _write(files)
    checkouts = {"daskload": harness.ROOT} | ({OTHER: args.against} if args.against else {})
    contestants = {name: partial(_convert, files, path, root) for name, root in checkouts.items()}
    inflate = {
        "Python's bz2, inflating alone": lambda _: harness.run("converters", "inflate", path)
    }
    results = harness.in_turn(contestants | inflate, min(args.rounds, 3))
    harness.print_table(f"{path.stat().st_size / 1e6:.0f} MB of bzip2", results, "seconds", ".2f")
    return results


if __name__ == "__main__":
    with harness.arguments(__doc__) as arguments:
        measure(arguments)
