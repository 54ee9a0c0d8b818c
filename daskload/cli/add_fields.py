"""`daskload add-fields`."""

from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.inspect import print_result


@click.command("add-fields")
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
