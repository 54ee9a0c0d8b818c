"""`daskload export`."""

import json
from typing import Any

import click

import daskload
from daskload.cli import cluster, options


@click.command()
@click.argument("dataset")
@click.argument("dest")
@click.option("--format", required=True, help="mtx, svmlight, xc, zarr, webdataset or tfrecord.")
@options.overwrite
@cluster.flags
@options.storage_options
@options.as_json
def export(dataset: str, as_json: bool, **keywords: Any) -> None:
    """Write DATASET into the folder DEST, for other tools."""
    source = daskload.open_dataset(dataset, storage_options=keywords["storage_options"])
    with cluster.scheduler_from(keywords) as scheduler:
        files = daskload.export(source, scheduler=scheduler, **keywords)
    click.echo(json.dumps({"files": files}) if as_json else f"Wrote {len(files):,} file(s).")
