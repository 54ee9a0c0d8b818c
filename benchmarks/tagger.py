"""The three commands at their defaults, beside Omikuji and PECOS at theirs, on the same features.

--titles is a TSV file of subjects and titles, or a file in the XC format, with "train" in its name.
Beside it lies the same with "test". daskload's training includes converting the raw file. The peers
get features that are ready. With `--parts serving`, the models in --folder are used again.
"""

import shutil
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.contestant import enter

_TEXT = ["--columns", "words=title", "--label-columns", "indices=subjects,separator=|"]


def train(file: str, folder: str) -> None:
    from daskload.cli.main import main

    flags = _TEXT if ".tsv" in file else []
    shutil.rmtree(f"{folder}/dataset", ignore_errors=True)
    main(["convert", file, f"{folder}/dataset", *flags], standalone_mode=False)
    main(
        ["train", f"{folder}/dataset", f"{folder}/model.bin", "--overwrite"], standalone_mode=False
    )


def predict(file: str, folder: str) -> dict[str, Any]:
    """Tags raw records one by one, and then the raw file into Parquet."""
    import fsspec

    import daskload
    from daskload.torch import Tagger

    tagger = Tagger.load(f"{folder}/model.bin")
    report = tagger.evaluate(file)
    if ".tsv" in file:
        with fsspec.open(file, "rt", compression="infer") as lines:
            records: list[Any] = [[{"title": line.rstrip("\n").split("\t")[1]}] for line in lines][
                1:
            ]
    else:
        matrix, _ = daskload.convert(file, f"{folder}/test", like=tagger.encoder).to_scipy()
        records = [matrix[[row]] for row in range(matrix.shape[0])]
    for record in records[:200]:
        tagger.predict(record)
    started = time.perf_counter()
    for record in records:
        tagger.predict(record)
    report["microseconds_a_record"] = 1e6 * (time.perf_counter() - started) / len(records)
    started = time.perf_counter()
    n_rows = tagger.write_predictions(file, f"{folder}/tags", overwrite=True)
    return report | {"rows_a_second": n_rows / (time.perf_counter() - started)}


def _write_features(folder: Path, test: Path) -> None:
    """Writes for the peers what daskload's model sees."""
    from scipy.sparse import csr_matrix, save_npz

    import daskload
    from daskload.torch import Tagger

    encoder = Tagger.load(folder / "model.bin").encoder
    pieces: dict[str, Any] = {
        "train": folder / "dataset",
        "test": daskload.convert(test, folder / "test", like=encoder),
    }
    for name, rows in pieces.items():
        ready = daskload.transform(rows, folder / f"{name}-ready", encoder.steps, overwrite=True)
        matrices: Any = ready.to_scipy()
        for kind, matrix in zip("XY", matrices, strict=True):
            save_npz(folder / f"{name}_{kind}.npz", csr_matrix(matrix), compressed=False)
    written, *_ = daskload.export(folder / "train-ready", folder / "xc", "xc", overwrite=True)
    shutil.copy(written, folder / "train.txt")


def main() -> None:
    with harness.arguments(__doc__, rounds=3) as args:
        if args.titles is None:
            raise SystemExit("Name the training file, with --titles.")
        file, folder = args.titles.absolute(), args.folder
        test = file.with_name(file.name.replace("train", "test"))

        def of_peer(name: str, work: str, _: bool = False) -> harness.Run:
            python = harness.python_of("trees", args)
            return harness.run("peers.label_trees", f"{name.lower()}_{work}", folder, python=python)

        peers = harness.chosen(["Omikuji", "PECOS"], args)
        if not args.parts or "training" in args.parts:  # once, as each takes minutes
            results = {"daskload": [harness.run("tagger", "train", file, folder)]}
            _write_features(folder, test)
            results |= {name: [of_peer(name, "train")] for name in peers}
            harness.print_table("Training", results, "seconds", ".1f")
        if not args.parts or "serving" in args.parts:
            calls = {"daskload": lambda _: harness.run("tagger", "predict", test, folder)}
            calls |= {name: partial(of_peer, name, "predict") for name in peers}
            results = harness.in_turn(calls, max(args.rounds, 1))
            for name, runs in results.items():
                print(name, *(f"P@{k} {100 * runs[0][f'precision@{k}']:.1f}" for k in (1, 3, 5)))
            results.pop("PECOS", None)
            harness.print_table("One record", results, "microseconds_a_record", ",.0f")
            harness.print_table("A file", results, "rows_a_second", ",.0f")


if __name__ == "__main__":
    if sys.argv[1:2] and not sys.argv[1].startswith("-"):
        enter({"train": train, "predict": predict})
    else:
        main()
