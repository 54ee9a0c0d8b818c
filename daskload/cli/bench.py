"""Defines `daskload bench`, which finds the loader settings that suit a dataset and machine."""

import json
import time
from collections.abc import Iterable
from typing import Any

import click

import daskload
from daskload.cli import options
from daskload.cli.help import Command
from daskload.core.arrays import MIB
from daskload.dataset.opening import view_of
from daskload.loading.options import BUFFER_BYTES


@click.command(cls=Command)
@click.argument("dataset")
@click.option(
    "--batch-size",
    type=click.IntRange(1),
    default=1024,
    show_default=True,
    help="The rows in a batch.",
)
@click.option("--device", default="cpu", show_default=True, help="Where batches are delivered.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=3.0,
    show_default=True,
    help="How long to try each setting.",
)
@options.storage_options
@options.as_json
def bench(
    dataset: str,
    batch_size: int,
    device: str,
    seconds: float,
    storage_options: dict[str, Any] | None,
    as_json: bool,
) -> None:
    """Time a few Loader settings on DATASET, and print the best."""
    from daskload.torch import Loader

    opened = daskload.open_dataset(dataset, storage_options=storage_options)
    if len(opened) == 0:
        raise click.ClickException(f"{opened.url} has no rows to time.")
    default_bytes = Loader(opened, batch_size, world_size=1)._stream.window(1).n_bytes
    results: list[dict[str, Any]] = []

    def measure(threads: int, buffer_bytes: int | None, seconds: float) -> dict[str, Any]:
        settings = {"threads": threads, "buffer_bytes": buffer_bytes or default_bytes}
        # A seed of its own, so that a trial does not find the last one's rows in the page cache.
        loader = Loader(
            opened,
            batch_size,
            seed=len(results),
            world_size=1,
            device=device,
            threads=threads,
            buffer_bytes=buffer_bytes,
        )
        return settings | {"rows_per_second": _rate(loader, seconds)}

    def best_after(trials: Iterable[tuple[int, int | None]]) -> dict[str, Any]:
        for trial in trials:
            results.append(measure(*trial, seconds))
            if not as_json:
                click.echo(_line(results[-1], default_bytes))
        return max(results, key=lambda result: result["rows_per_second"])

    usual = view_of(opened).segment.default_threads
    measure(usual, None, 0)  # loads the kernels
    best = best_after((n, None) for n in sorted({1, max(usual // 2, 1), usual, 2 * usual}))
    if view_of(opened).segment.is_shuffled and len(view_of(opened).members) == 1:
        sizes = BUFFER_BYTES // 4, BUFFER_BYTES * 4  # with other rows, these might mix worse
        best = best_after((best["threads"], size) for size in sizes)
    click.echo(
        json.dumps({"best": best, "trials": results})
        if as_json
        else f"Best:\n{_line(best, default_bytes)}"
    )


def _rate(loader: Iterable[Any], seconds: float) -> int:
    """Measure rows a second. Filling the buffer counts, but `seconds` start at the first batch."""
    started = time.perf_counter()
    n_rows = 0
    deadline = None
    while True:
        for batch in loader:
            n_rows += int(batch.features.shape[0])
            now = time.perf_counter()
            deadline = deadline or now + seconds
            if now >= deadline:
                return round(n_rows / (now - started))


def _line(result: dict[str, Any], default_bytes: int) -> str:
    settings = f"threads={result['threads']}"
    if result["buffer_bytes"] != default_bytes:  # which is better left unsaid
        settings += f", buffer_bytes={result['buffer_bytes'] // MIB} * 2**20"
    return f"{result['rows_per_second']:>12,} rows/s with {settings}"
