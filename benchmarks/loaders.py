"""Ways to get shuffled batches of features and labels. Each gives a function for one epoch."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.contestant import enter, memory
from benchmarks.epochs import Batch, Epoch, time_epochs


def _built(batches: Iterable[Any]) -> Iterator[Batch]:
    return ((batch.row_ids, batch.features, batch.labels) for batch in batches)


def loader(url: str, batch_size: str, cache: str = "", threads: str = "") -> Epoch:
    from daskload.torch import Loader

    n_threads = int(threads) if threads else None
    batches = Loader(url, int(batch_size), cache=cache or None, threads=n_threads)
    return lambda: _built(batches)


def loader_mapping_anew(url: str, batch_size: str) -> Epoch:
    """A given buffer keeps nothing mapped, so each epoch is like one of a large dataset."""
    from daskload.torch import Loader

    batches = Loader(url, int(batch_size), buffer_bytes=2**27)
    return lambda: _built(batches)


def loader_of_fields(url: str, batch_size: str) -> Epoch:
    from daskload.torch import Loader

    batches = Loader(url, int(batch_size))
    return lambda: _built(batch for batch in batches if len(batch.fields) == 3)


def _tensor_for_each_array(batch: Any) -> Any:
    parts = (batch.feature_offsets, batch.feature_indices, batch.feature_values)
    parts += (batch.label_offsets, batch.label_indices)  # type: ignore[assignment]
    return batch.row_ids.numpy().tobytes(), [part.clone() for part in parts]


def workers(url: str, batch_size: str, packing: str) -> Epoch:
    import torch

    import daskload
    from daskload.torch import SparseIterableDataset

    dataset, is_packed = daskload.open_dataset(url), packing == "packed"
    rows = SparseIterableDataset(
        dataset, int(batch_size), transform=None if is_packed else _tensor_for_each_array
    )
    batches = torch.utils.data.DataLoader(
        rows, batch_size=None, num_workers=2, persistent_workers=True
    )

    def rebuilt() -> Iterator[Batch]:
        for id_bytes, (offsets, indices, values, label_offsets, labels) in batches:
            ids, csr = (
                torch.frombuffer(bytearray(id_bytes), dtype=torch.int64),
                torch.sparse_csr_tensor,
            )
            features = csr(
                offsets, indices, values, (len(ids), dataset.n_features), check_invariants=False
            )
            shape = len(ids), dataset.n_labels or 0
            yield (
                ids,
                features,
                csr(label_offsets, labels, torch.ones(len(labels)), shape, check_invariants=False),
            )

    def epoch() -> Iterator[Batch]:
        rows.set_epoch(rows.epoch + 1)
        return _built(batches) if is_packed else rebuilt()

    return epoch


def scipy_in_memory(url: str, batch_size: str, order: str = "shuffled") -> Epoch:
    """In source order, a batch is a plain copy of slices: a ceiling for any loader."""
    import numpy as np

    import daskload

    features, labels = daskload.open_dataset(url).to_scipy()
    assert labels is not None
    n_rows, size, rng = features.shape[0], int(batch_size), np.random.default_rng(0)

    def shuffled() -> Iterator[Batch]:
        for rows in np.split(rng.permutation(n_rows), range(size, n_rows, size)):
            yield rows, features[rows], labels[rows]

    def copied(matrix: Any, start: int) -> Any:
        offsets = matrix.indptr[start : start + size + 1]
        own = slice(offsets[0], offsets[-1])
        return offsets - offsets[0], matrix.indices[own].copy(), matrix.data[own].copy()

    def in_order() -> Iterator[Batch]:
        for start in range(0, n_rows, size):
            yield (
                np.arange(start, min(start + size, n_rows)),
                copied(features, start),
                copied(labels, start),
            )

    return shuffled if order == "shuffled" else in_order


def epochs(check: str, name: str, *arguments: str) -> dict[str, Any]:
    return time_epochs(globals()[name](*arguments), check=check == "True")


def first_batch(url: str) -> dict[str, Any]:
    from daskload.torch import Loader

    started = time.perf_counter()
    next(iter(Loader(url, 1024))).features  # noqa: B018
    return {"first_batch_seconds": time.perf_counter() - started}


def resident(url: str, n_epochs: str) -> dict[str, Any]:
    """The greatest resident memory seen in each epoch."""
    from daskload.torch import Loader

    batches = Loader(url, 1024)
    peaks = [
        max(memory("VmRSS") for step, _ in enumerate(batches) if step % 16 == 0)
        for _ in range(int(n_epochs))
    ]
    return {"resident_bytes": peaks}


if __name__ == "__main__":
    enter(globals())
