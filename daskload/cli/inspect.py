"""Defines the commands that look at a dataset: info, verify and report."""

import json
import os
from pathlib import Path
from typing import Any

import click

import daskload
from daskload.cli import cluster, options
from daskload.cli.destinations import ReportFile
from daskload.cli.help import Command
from daskload.cli.report.page import MARK, render
from daskload.core.arrays import readable_bytes
from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.steps.statistics import warnings_of


def describe(dataset: daskload.Dataset) -> dict[str, Any]:
    """Gather the facts that --json prints about a dataset."""
    segment = dataset._segment
    members = [member for _, member in segment.members]
    manifests = [member.manifest for member in members if member.manifest]
    groups = range(len(segment.group_rows))
    seeds = {manifest.order.seed for manifest in manifests}
    return {
        "url": dataset.url,
        "id": segment.id,
        "format_version": max(manifest.version for manifest in manifests),
        "n_rows": len(dataset),
        "n_features": dataset.n_features,
        "n_labels": dataset.n_labels,
        "dtype": dataset.dtype.name,
        "n_feature_entries": segment.n_items(FEATURES, groups),
        "n_label_entries": segment.n_items(LABELS, groups) if LABELS in segment.schema else 0,
        "shuffle_seed": seeds.pop() if len(seeds) == 1 else None,
        "group_field": segment.group_field,
        "n_groups": None if segment.n_groups is None else int(segment.n_groups.sum()),
        "members": [] if segment.manifest else [m.name for m in members],
        "n_parts": sum(len(manifest.parts) for manifest in manifests),
        "n_row_groups": len(segment.group_rows),
        "stored_bytes": segment.n_file_bytes,
        "decoded_bytes": int(
            (segment.group_bytes + segment.added_bytes(segment.schema.names)).sum()
        ),
        "fields": {
            name: {
                "kind": field.kind,
                "dtype": field.dtype.name,
                "width": field.width,
                "n_categories": None if field._names is None else len(field._names),
            }
            for name, field in dataset.fields.items()
        },
        "steps": [type(step).__name__ for step in dataset.steps],
        "sources": [source["name"] for m in manifests for source in m.origin["sources"]],
    }


def print_result(dataset: daskload.Dataset, as_json: bool) -> None:
    summary = repr(dataset).removeprefix("<Dataset ").removesuffix(">")
    click.echo(json.dumps(describe(dataset)) if as_json else f"Ready: {summary}")


@click.command(cls=Command)
@click.argument("dataset")
@click.option(
    "--stats", is_flag=True, help="Read all the rows too, for their lengths and warnings."
)
@options.storage_options
@options.as_json
def info(dataset: str, stats: bool, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Summarise DATASET from its manifest."""
    opened = daskload.open_dataset(dataset, storage_options=storage_options)
    facts = describe(opened)
    more = {}
    if facts["steps"]:
        more["steps"] = ", ".join(facts["steps"])
    if stats:
        found = daskload.stats(opened)
        facts |= {
            "row_length_quartiles": found.row_length_quantiles().tolist(),
            "warnings": warnings_of(found),
        }
        more["row lengths"] = (
            ", ".join(map(str, facts["row_length_quartiles"])) + " (least, quartiles, greatest)"
        )
        more["warnings"] = "; ".join(facts["warnings"]) or "none"
    if as_json:
        click.echo(json.dumps(facts))
        return

    def matrix(n_columns: int | None, n_entries: int) -> str:
        per_row = n_entries / max(facts["n_rows"], 1)
        return (
            "none"
            if n_columns is None
            else f"{n_columns:,} ({n_entries:,} entries, {per_row:,.1f} a row)"
        )

    features = matrix(facts["n_features"], facts["n_feature_entries"])
    seed, sources = facts["shuffle_seed"], facts["sources"]
    order = "in source order" if seed is None else f"shuffled with seed {seed}"
    if facts["group_field"]:
        order = "in the order of their first rows" if seed is None else order
    order = f"in {len(facts['members']):,} member(s)" if facts["members"] else order
    if facts["group_field"]:
        order = f"in {facts['n_groups']:,} group(s) of {facts['group_field']!r}, {order}"
    stored, decoded = (readable_bytes(facts[f"{kind}_bytes"]) for kind in ("stored", "decoded"))
    unlisted = f" and {len(sources) - 4:,} more" if len(sources) > 4 else ""
    options.print_fields(
        {
            "dataset": f"{facts['url']} (format {facts['format_version']}, id {facts['id']})",
            "rows": f"{facts['n_rows']:,}, {order}",
            "features": f"{features}, {facts['dtype']}",
            "labels": matrix(facts["n_labels"], facts["n_label_entries"]),
            **{f"field {name!r}": str(field) for name, field in opened.fields.items()},
            "size": f"{stored} stored, {decoded} decoded",
            "layout": f"{facts['n_parts']:,} part(s), {facts['n_row_groups']:,} row group(s)",
            "sources": ", ".join(sources[:4]) + unlisted,
            **more,
        }
    )


@click.command(cls=Command)
@click.argument("dataset")
@options.storage_options
@options.progress
@options.as_json
def verify(
    dataset: str, storage_options: dict[str, Any] | None, progress: bool | None, as_json: bool
) -> None:
    """Read every byte of DATASET. Exits with 1 if any is damaged."""
    try:
        opened = daskload.open_dataset(dataset, storage_options=storage_options)
        opened.verify(progress=progress)
    except daskload.DatasetError as error:
        if as_json:
            click.echo(json.dumps({"ok": False, "error": str(error)}))
        raise
    click.echo(
        json.dumps({"ok": True}) if as_json else f"{opened.url} is whole: {len(opened):,} rows."
    )


@click.command(cls=Command)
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
    page = ReportFile(str(out), MARK, "OUT")
    page.check()
    with cluster.scheduler_from(keywords) as scheduler:
        stats = daskload.stats(opened, scheduler=scheduler, **keywords)
    page.save(render(opened, stats).encode())
    click.echo(f"Wrote {out}")
