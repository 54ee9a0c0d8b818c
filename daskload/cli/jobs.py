"""Defines the commands that write from a dataset: add-fields, export, save and transform."""

import json
from contextlib import suppress
from dataclasses import fields
from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.destinations import refuse_replacing_a_source
from daskload.cli.help import Command
from daskload.cli.inspect import print_result
from daskload.steps import Step
from daskload.steps.serialization import KINDS


@click.command("add-fields", cls=Command)
@click.argument("dataset")
@click.argument("table", nargs=-1, required=True)
@options.fields
@click.option("--overwrite", is_flag=True, help="Replace fields of the same names.")
@options.scratch
@cluster.flags
@options.storage_options
@options.source_options
@options.as_json
def add_fields(dataset: str, table: tuple[str, ...], as_json: bool, **keywords: Any) -> None:
    """Add the columns of the Parquet or CSV files TABLE, or those in --field, to DATASET.

    Rows match by a row_id column if there is one, and else by position.
    """
    with cluster.scheduler_from(keywords) as scheduler:
        result = daskload.add_fields(dataset, table, scheduler=scheduler, **keywords)
    print_result(result, as_json)


@click.command(cls=Command)
@click.argument("dataset")
@click.argument("dest")
@click.option(
    "--format", required=True, help="mtx, svmlight, xc, h5ad, zarr, webdataset or tfrecord."
)
@click.option("--features/--no-features", default=True, help="Whether h5ad or zarr is to have X.")
@options.overwrite
@cluster.flags
@options.storage_options
@options.as_json
def export(dataset: str, as_json: bool, **keywords: Any) -> None:
    """Write DATASET into the folder DEST, for other tools. For h5ad, DEST is the file."""
    source = daskload.open_dataset(dataset, storage_options=keywords["storage_options"])
    with cluster.scheduler_from(keywords) as scheduler:
        files = daskload.export(source, scheduler=scheduler, **keywords)
    click.echo(json.dumps({"files": files}) if as_json else f"Wrote {len(files):,} file(s).")


@click.command(cls=Command)
@click.argument("datasets", nargs=-1, required=True)
@click.argument("dest")
@options.order
@options.overwrite
@options.scratch
@cluster.flags
@options.part_sizes
@options.storage_options
@options.as_json
def save(datasets: tuple[str, ...], as_json: bool, **keywords: Any) -> None:
    """Write DATASETS, which are folders or globs, as one shuffled dataset in DEST."""
    refuse_replacing_a_source(datasets, keywords)
    options.settle_groups(keywords)
    named = datasets if len(datasets) > 1 else datasets[0]
    source = daskload.open_dataset(named, storage_options=keywords["storage_options"])
    with cluster.scheduler_from(keywords) as scheduler:
        result = daskload.save(source, scheduler=scheduler, **keywords)
    print_result(result, as_json)


def parse_step(text: str) -> Step:
    """Read the value of --step.

    >>> parse_step("select-features min_count=5"), parse_step("Normalize norm=l1")
    (SelectFeatures(columns=None, min_count=5, top_k=None), Normalize(norm='l1', total=None))
    """
    name, *pairs = text.split() or [""]
    kinds = {kind.lower(): step for kind, step in KINDS.items()}
    kind = kinds.get(name.lower().replace("-", ""))
    if kind is None:
        raise click.BadParameter(f"{name!r} is not one of {', '.join(KINDS)}.")
    try:
        step: Step = kind(**dict(map(_setting, pairs)))
    except (TypeError, ValueError) as error:
        keys = ", ".join(field.name for field in fields(kind) if field.repr) or "none"
        raise click.BadParameter(f"{text!r}: {error} (its keys: {keys})") from None
    return step


def _setting(pair: str) -> tuple[str, Any]:
    key, _, text = pair.partition("=")
    if key == "fields":  # a field's name is text, even if it looks like a number
        return key, [name for name in text.split(",") if name]
    return key, text if key == "field" else _value(text)


def _value(text: str) -> Any:
    if "," in text:
        return [_value(item) for item in text.split(",") if item]
    with suppress(ValueError):
        return json.loads(text.lower().replace("none", "null"))
    return text


@click.command(cls=Command)
@click.argument("dataset")
@click.argument("dest")
@click.option(
    "--step",
    "steps",
    type=parse_step,
    multiple=True,
    metavar="'NAME KEY=VALUE...'",
    help=f"Repeat for each, in order. Lists are joined by commas. Names: {', '.join(KINDS)}.",
)
@click.option(
    "--steps-from", metavar="DATASET", help="First apply the fitted steps that made this."
)
@options.overwrite
@cluster.flags
@options.storage_options
@options.as_json
def transform(
    dataset: str, steps: list[Step], steps_from: str | None, as_json: bool, **keywords: Any
) -> None:
    """Fit steps on DATASET, and write the result to DEST."""
    refuse_replacing_a_source([dataset], keywords)
    storage = keywords["storage_options"]
    fitted = daskload.open_dataset(steps_from, storage_options=storage).steps if steps_from else []
    if not (fitted or steps):
        raise click.UsageError("Give --step, or --steps-from a dataset that transform wrote.")
    source = daskload.open_dataset(dataset, storage_options=storage)
    with cluster.scheduler_from(keywords) as scheduler:
        result = daskload.transform(
            source, steps=[*fitted, *steps], scheduler=scheduler, **keywords
        )
    print_result(result, as_json)
