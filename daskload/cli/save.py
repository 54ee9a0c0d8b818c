"""`daskload save`."""

from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.destinations import refuse_replacing_a_source
from daskload.cli.inspect import print_result


@click.command()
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
    named = datasets if len(datasets) > 1 else datasets[0]
    source = daskload.open_dataset(named, storage_options=keywords["storage_options"])
    with cluster.scheduler_from(keywords) as scheduler:
        result = daskload.save(source, scheduler=scheduler, **keywords)
    print_result(result, as_json)
