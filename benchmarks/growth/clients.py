"""What an epoch costs of a storage's clients and API calls, on stand-ins."""

from pathlib import Path

import daskload
from benchmarks import harness
from benchmarks.growth import Work, case
from benchmarks.stand_ins import HdfsClient, hdfs, hub, write_numbered_files


@case("an epoch on HDFS, by the number of files", size=50)
def hdfs_files(size: int, folder: Path) -> Work:
    write_numbered_files([folder / f"{number}.parquet" for number in range(size)])

    def work() -> dict[str, int]:
        with hdfs() as namenode:
            _load(daskload.open_parquet(f"{namenode}{folder}", columns=["x"]), size)
            return {"clients": len(HdfsClient.alive)}

    return work


@case("an epoch on the Hugging Face Hub, by the number of files", size=50)
def hub_files(size: int, folder: Path) -> Work:
    write_numbered_files([folder / f"train/{number}.parquet" for number in range(size)])

    def work() -> dict[str, int]:
        with hub(folder) as server:
            url = "hf://datasets/lab/rows/train"
            _load(daskload.open_parquet(url, columns=["x"], storage_options=server.options), size)
            return {"API calls": len(server.api_calls)}

    return work


def _load(dataset: daskload.Dataset, n_rows: int) -> None:
    n_loaded = sum(len(batch.row_ids) for batch in daskload.batches(dataset, 10))
    harness.require_equal("rows", n_loaded, n_rows)
