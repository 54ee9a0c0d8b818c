"""The streaming Polars script that `benchmarks.clicks` compares with."""

from pathlib import Path

import polars as pl

from benchmarks.contestant import enter

NUMBERS = [f"I{number}" for number in range(1, 14)]
CATEGORIES = [f"C{number}" for number in range(1, 27)]


def prepare(source: str, dest: str, min_count: str) -> None:
    """Parses the text once, into Parquet, from which each count reads only its own column.

    That is faster than `collect_all` on the text, and leaner. `replace_strict` is as fast as a
    cast to an `Enum`, and faster than joins.
    """
    schema = {"Label": pl.Int8} | dict.fromkeys(NUMBERS, pl.Int64)
    raw = Path(dest) / "raw.parquet"
    text = pl.scan_csv(source, schema=schema | dict.fromkeys(CATEGORIES, pl.String))
    text.sink_parquet(raw, compression="lz4")
    rows = pl.scan_parquet(raw)

    columns = []
    for name in NUMBERS:
        logs = pl.col(name).fill_null(0).clip(0).log1p()
        moments = rows.select(mean=logs.mean(), deviation=logs.std(ddof=0))
        mean, deviation = moments.collect(engine="streaming").row(0)
        columns.append(((logs - mean) / deviation).cast(pl.Float32))
    for name in CATEGORIES:
        counts = rows.group_by(name).len().drop_nulls().filter(pl.col("len") >= int(min_count))
        kept = counts.sort("len", name, descending=[True, False]).collect(engine="streaming")[name]
        codes = pl.int_range(len(kept), dtype=pl.Int32, eager=True)
        columns.append(pl.col(name).replace_strict(kept, codes, default=-1))
    rows.with_columns(columns).sink_parquet(Path(dest) / "clicks.parquet", compression="lz4")
    raw.unlink()


if __name__ == "__main__":
    enter(globals())
