"""Defines the commands train, evaluate and predict. They import torch only when they run."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from daskload.cli import options
from daskload.cli.help import Command, examples
from daskload.storage.location import Location

_POSITIVE = click.IntRange(1)
_SHOWN = [
    *(f"{name}@{k}" for name in ("precision", "ndcg", "psp") for k in (1, 3, 5)),
    "micro_f1",
    "macro_f1",
]

_model_options = options.together(
    click.option("--format", help="The source's format, where its name does not tell."),
    click.option(
        "--columns",
        multiple=True,
        callback=options.side_by_side,
        metavar="NAMES",
        help="The source's columns, if they have other names than in training.",
    ),
    options.progress,
    options.storage_options,
    options.source_options,
    options.as_json,
)


@click.command(
    cls=Command,
    epilog=examples(
        "daskload train data/train model.bin",
        "torchrun --nproc-per-node 4 -m daskload train data/train model.bin",
    ),
)
@click.argument("dataset")
@click.argument("model")
@click.option("--valid", metavar="SOURCE", help="Rows to hold out.  [default: some of DATASET]")
@click.option("--epochs", type=_POSITIVE, help="Passes over the rows.  [default: by the data]")
@click.option("--hidden", type=_POSITIVE, help="The length of a row's embedding.  [default: 128]")
@click.option("--max-features", type=_POSITIVE, help="Use only so many of the commonest features.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="Decides all chance."
)
@click.option("--device", help="Such as cpu or cuda:1.  [default: a GPU, if there is one]")
@click.option("--overwrite", is_flag=True, help="Replace MODEL, and any checkpoint of another run.")
@options.progress
@options.storage_options
def train(dataset: str, model: str, overwrite: bool, **keywords: Any) -> None:
    """Train a model that gives rows their labels, and write it to the file MODEL.

    If it is stopped, the same command goes on from MODEL.checkpoint.
    """
    from daskload.torch import Tagger
    from daskload.torch.tagger.archive import require_writable

    storage = keywords["storage_options"]
    file, checkpoint = (Location.parse(name, storage) for name in (model, f"{model}.checkpoint"))
    is_first = int(os.environ.get("RANK", 0)) == 0
    if is_first:
        require_writable(file)
    if file.exists() and not overwrite:
        raise click.ClickException(f"{file} exists. Pass --overwrite to replace it.")
    with _showing_choices():
        tagger = Tagger.fit(
            dataset, checkpoint=f"{model}.checkpoint", overwrite=overwrite, **keywords
        )
    if is_first:
        tagger.save(model, storage_options=storage)
        checkpoint.remove()
        click.echo(f"Wrote {file}.")


@click.command(
    cls=Command,
    epilog=examples(
        "daskload evaluate model.bin test.tsv",
        "daskload evaluate model.bin test_X.mtx --labels test_Y.mtx --json",
    ),
)
@click.argument("model")
@click.argument("source", nargs=-1, required=True)
@click.option(
    "--labels", multiple=True, metavar="FILE", help="The labels' file, if they lie apart."
)
@click.option(
    "--label-columns",
    multiple=True,
    callback=options.side_by_side,
    metavar="NAMES",
    help="The labels' columns, if they have other names than in training.",
)
@_model_options
def evaluate(model: str, source: tuple[str, ...], as_json: bool, **keywords: Any) -> None:
    """Score MODEL on SOURCE: a dataset, or files that are read as the training data's were."""
    scores = _loaded(model, keywords).evaluate(_one_or_list(source), **_given(keywords))
    if as_json:
        click.echo(json.dumps(scores))
    else:
        options.print_fields({name: f"{100 * scores[name]:5.1f}" for name in _SHOWN})


@click.command(cls=Command, epilog=examples("daskload predict model.bin new.tsv out/tags"))
@click.argument("model")
@click.argument("source", nargs=-1, required=True)
@click.argument("dest")
@click.option(
    "-k", "--top", "k", type=_POSITIVE, default=5, show_default=True, help="Labels a row."
)
@click.option(
    "--keep", multiple=True, metavar="COLUMN", help="A column to write too, such as an id."
)
@options.overwrite
@_model_options
def predict(model: str, source: tuple[str, ...], dest: str, as_json: bool, **keywords: Any) -> None:
    """Write the labels that MODEL gives the rows of SOURCE, as Parquet in the folder DEST.

    SOURCE is a dataset, or files that are read as the training data's were.
    """
    n_rows = _loaded(model, keywords).write_predictions(
        _one_or_list(source), dest, **_given(keywords)
    )
    folder = Location.parse(dest, keywords["storage_options"])
    message = f"Wrote the labels of {n_rows:,} rows to {folder}."
    click.echo(json.dumps({"n_rows": n_rows, "url": str(folder)}) if as_json else message)


def _loaded(model: str, keywords: dict[str, Any]) -> Any:
    from daskload.torch import Tagger

    return Tagger.load(model, storage_options=keywords["storage_options"])


def _one_or_list(source: tuple[str, ...]) -> str | list[str]:
    return source[0] if len(source) == 1 else list(source)


def _given(keywords: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if value not in (None, ())}


@contextmanager
def _showing_choices() -> Iterator[None]:
    """Prints what training logs. Other jobs' messages of that level stay unseen."""
    logger, handler = logging.getLogger("daskload.tagger"), logging.StreamHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
