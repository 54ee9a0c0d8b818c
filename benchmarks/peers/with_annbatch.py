"""annbatch over sharded Zarr, through zarrs. It has no sparse labels, so it is spared them."""

from pathlib import Path
from typing import Any

import anndata
import numpy as np
import zarr
from annbatch import Loader, write_sharded
from scipy.sparse import csr_matrix

from benchmarks.epochs import BATCH_ROWS, Epoch
from benchmarks.peers.shuffled import Shuffled

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def write(
    source: Shuffled, folder: Path, *, chunk_entries: int, compressed: bool, narrow: bool = False
) -> None:
    """`narrow` stores counts in two bytes. They are widened to float32 in each batch."""
    rows = chunk_entries * len(source.row_ids) // source.features.nnz
    group = zarr.open_group(folder / "data.zarr", mode="w")
    matrix = csr_matrix(source.features, dtype=np.uint16 if narrow else np.float32)
    options = {} if compressed else {"compressors": ()}
    write_sharded(group, anndata.AnnData(matrix), n_obs_per_chunk=rows, **options)
    np.save(folder / "row_ids.npy", source.row_ids)


def open_epoch(folder: Path, buffer_rows: int, *, chunks: int) -> Epoch:
    """`chunks` runs of rows fill the buffer."""
    matrix = anndata.io.sparse_dataset(zarr.open_group(folder / "data.zarr", mode="r")["X"])
    row_ids = np.load(folder / "row_ids.npy")
    loader = Loader(
        batch_size=BATCH_ROWS,
        chunk_size=max(buffer_rows // BATCH_ROWS, 1) * BATCH_ROWS // chunks,
        preload_nchunks=chunks,
        shuffle=True,
        return_index=True,
        preload_to_gpu=False,
    ).add_dataset(matrix)
    return lambda: ((row_ids[batch["index"]], _in_float32(batch["X"]), None) for batch in loader)


def _in_float32(matrix: Any) -> Any:
    matrix.data = matrix.data.astype(np.float32, copy=False)
    return matrix
