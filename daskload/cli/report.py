"""`daskload report`."""

import os
from pathlib import Path
from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.pages import Page
from daskload.report.page import MARK, render


@click.command()
@click.argument("dataset")
@click.argument("out", type=click.Path(dir_okay=False, path_type=Path))
@cluster.flags
@options.storage_options
def report(
    dataset: str, out: Path, storage_options: dict[str, Any] | None, **keywords: Any
) -> None:
    """Write an HTML page about DATASET to OUT, with plots and warnings."""
    opened = daskload.open_dataset(dataset, storage_options=storage_options)
    if not os.path.isdir(out.parent):
        raise click.BadParameter(f"there is no folder {out.parent}.", param_hint="OUT")
    (page := Page(str(out), MARK, "OUT")).check()
    with cluster.scheduler_from(keywords) as scheduler:
        stats = daskload.stats(opened, scheduler=scheduler, **keywords)
    page.save(render(opened, stats).encode())
    click.echo(f"Wrote {out}")
