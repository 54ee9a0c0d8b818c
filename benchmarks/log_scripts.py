"""The Polars and DuckDB scripts that `benchmarks.logs` compares with.

Each sorts a log by user and time, and writes a row of lists for each user. Neither shuffles the
rows, nor makes the matrix of ratings, as daskload also does.
"""

from benchmarks.contestant import enter


def polars(source: str, dest: str) -> None:
    import polars as pl

    lines = pl.scan_csv(source).sort("user", "time", maintain_order=True)
    lines.group_by("user", maintain_order=True).agg("item", "rating").sink_parquet(
        dest, compression="lz4"
    )


def polars_within_groups(source: str, dest: str) -> None:
    import polars as pl

    lists = pl.col("item", "rating").sort_by("time", maintain_order=True)
    pl.scan_csv(source).group_by("user").agg(lists).sink_parquet(dest, compression="lz4")


def duckdb(source: str, dest: str) -> None:
    import duckdb

    connection = duckdb.connect(config={"temp_directory": f"{dest}.spill"})
    lists = "user, list(item ORDER BY time) AS item, list(rating ORDER BY time) AS rating"
    connection.read_csv(source).aggregate(lists, "user").write_parquet(dest, compression="lz4")


if __name__ == "__main__":
    enter(globals())
