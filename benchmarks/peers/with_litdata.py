"""litdata over local chunks. It has no buffer: it shuffles the chunks, and the rows of each."""

from pathlib import Path

from litdata import StreamingDataset
from litdata.streaming.cache import Cache

from benchmarks.epochs import Epoch
from benchmarks.peers import samples
from benchmarks.peers.shuffled import Shuffled
from benchmarks.peers.workers import on_workers

_CHUNKS = 8  # workers that share a chunk are many times slower


def write(source: Shuffled, folder: Path, *, is_packed: bool) -> None:
    cache = Cache(str(folder), chunk_size=-(-len(source.row_ids) // _CHUNKS))
    for number, fields in enumerate(samples.fields_of(source)):
        cache[number] = samples.packed(fields) if is_packed else fields
    cache.done()
    cache.merge()


def open_epoch(folder: Path, buffer_rows: int, *, window: int, workers: int) -> Epoch:
    """`window` rows are decoded, and shuffled, together."""
    rows = StreamingDataset(
        str(folder), shuffle=True, batch_decode=window, item_shuffle_window=window
    )
    return on_workers(lambda: samples.batches(rows), workers)
