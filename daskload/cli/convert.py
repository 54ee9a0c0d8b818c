"""Defines `daskload convert`."""

import json
from pathlib import Path
from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.destinations import refuse_other_files
from daskload.cli.help import CommandWithGroups, examples
from daskload.cli.inspect import print_result
from daskload.cli.options import byte_size
from daskload.core.arrays import readable_bytes

_WHOLE, _BASE = click.IntRange(0), click.IntRange(0, 1)


@click.command(
    cls=CommandWithGroups,
    epilog=examples(
        "daskload convert X.mtx data/train --labels Y.mtx",
        "daskload convert 'logs/*.csv' data/logs --label-columns clicked",
        "daskload convert test.svm data/test --like data/train",
    ),
)
@click.argument("source", nargs=-1, required=True)
@click.argument("dest")
@click.option(
    "--like",
    metavar="ADDRESS",
    help="A dataset or an encoder's file: read the source as that one's was, into its columns.",
)
@click.option(
    "--labels", multiple=True, metavar="FILE", help="The labels' file or glob; repeat for several."
)
@click.option("--format", help="The source's format, where its name does not tell.")
@click.option("--label-format", help="The labels' format.")
@click.option("--transpose/--no-transpose", default=None, help="Take the source's columns as rows.")
@click.option(
    "--transpose-labels/--no-transpose-labels",
    default=None,
    help="Take the labels' columns as rows.",
)
@click.option(
    "--n-features", type=_WHOLE, help="The number of features, if the source does not say."
)
@click.option(
    "--n-labels", type=_WHOLE, help="The number of labels. With 1, 0 and 1 mean no and yes."
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "float64", "int64"]),
    help="The type of the features' values.  [default: float32]",
)
@click.option("--feature-base", type=_BASE, help="Whether indices count from 0 or 1.")
@click.option("--label-base", type=_BASE, help="Whether label ids count from 0 or 1.")
@click.option(
    "--columns",
    multiple=True,
    callback=options.side_by_side,
    metavar="NAMES",
    help="The columns that hold the features: a,b or words=a,ngrams=2 or indices=a,values=b; "
    "or JSON, where [] is none. Repeat for several, side by side.",
)
@click.option(
    "--label-columns",
    multiple=True,
    callback=options.side_by_side,
    metavar="NAMES",
    help="The columns that hold the labels: a or a,b or 'indices=a,separator=|'.",
)
@click.option("--feature-names", metavar="FILE", help="A file with a feature's name on each line.")
@click.option(
    "--feature-ids",
    type=lambda text: False if text.lower() == "none" else text,
    metavar="COLUMN",
    help="The column of AnnData's var with the genes' ids, or None.  [default: the usual ones]",
)
@click.option("--label-names", metavar="FILE", help="A file with a label's name on each line.")
@click.option(
    "--align",
    type=lambda text: text if text in ("union", "intersection") else Path(text),
    metavar="HOW",
    help="For files whose features differ: union, intersection, or a file of names.",
)
@options.fields
@click.option("--file-field", metavar="NAME", help="A field that names each row's file or folder.")
@click.option(
    "--rows", metavar="COLUMN", help="For a log: make a row of the lines that share this key."
)
@click.option("--order", metavar="COLUMN", help="For a log: the time that orders a row's lines.")
@click.option("--header/--no-header", default=None, help="Whether CSV starts with names.")
@click.option("--names", metavar="NAMES", help="The columns' names, for CSV without a header: a,b.")
@click.option(
    "--delimiter",
    type=lambda text: "\t" if text == r"\t" else text,
    metavar="MARK",
    help=r"What separates CSV cells, such as ';' or '\t'.  [default: as the file shows]",
)
@click.option(
    "--decimal",
    type=click.Choice([".", ","]),
    help="The decimal mark in CSV.  [default: as the file shows]",
)
@click.option("--compression", default="infer", help="A codec, or None.  [default: by suffix]")
@click.option(
    "--check-counts/--no-check-counts",
    default=True,
    help="Refuse a file that disagrees with its header.",
)
@options.order
@options.overwrite
@options.scratch
@cluster.flags
@click.option(
    "--range-bytes", type=byte_size, metavar="SIZE", help="How much text one task parses."
)
@options.part_sizes
@options.storage_options
@options.source_options
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@options.as_json
def convert(
    source: tuple[str, ...], dest: str, dry_run: bool, as_json: bool, **keywords: Any
) -> None:
    """Convert SOURCE files, stacked by rows, into a dataset in the folder DEST."""
    refuse_other_files(source, dest, keywords["storage_options"])
    options.settle_groups(keywords)
    keywords["labels"] = keywords["labels"] or None
    if names := keywords.pop("names"):
        if keywords["header"]:
            raise click.UsageError("--names is for a file without a header. Leave out --header.")
        keywords["header"] = names.split(",")
    if keywords["compression"].lower() == "none":
        keywords["compression"] = None
    with cluster.scheduler_from(keywords) as scheduler:
        if dry_run:
            _print_plan(source, dest, keywords | {"scheduler": scheduler}, as_json)
            return
        dataset = daskload.convert(source, dest, **keywords, scheduler=scheduler)
    print_result(dataset, as_json)


def _print_plan(
    source: tuple[str, ...], dest: str, keywords: dict[str, Any], as_json: bool
) -> None:
    from daskload.jobs.convert.job import estimate
    from daskload.jobs.convert.options import ConvertOptions
    from daskload.jobs.runner.refusals import showing_refusal

    with showing_refusal(keywords["scheduler"], "plan the conversion of", source):
        keywords["order_by"] = keywords.pop("order")
        plan = estimate(source, dest, ConvertOptions(**keywords))
    if as_json:
        click.echo(json.dumps(plan._asdict()))
        return
    partition = f", about {plan.partition_tasks:,} partition" if plan.partition_tasks else ""
    options.print_fields(
        {
            "rows": f"{plan.n_rows:,}",
            "entries": f"about {plan.n_entries:,}",
            "tasks": f"{plan.parse_tasks:,} parse{partition} and {plan.assemble_tasks:,} assemble",
            "scratch space": f"about {readable_bytes(plan.scratch_bytes)} in {plan.scratch}",
            "output size": f"up to about {readable_bytes(plan.output_bytes)}",
            "memory a task": f"up to about {readable_bytes(plan.task_memory_bytes)}",
        }
    )
