"""Checks every byte of a dataset, and every rule of the format."""

from collections.abc import Callable

import numpy as np

from daskload.support.arrays import offsets_of
from daskload.support.errors import DatasetError
from daskload.table.rows import Csr, Rows
from daskload.support.threads import in_parallel
from daskload.segments.stored.columns import from_table
from daskload.segments.stored.manifest import Manifest, Part, is_data_file
from daskload.segments.stored.parquet.footer import MAGIC
from daskload.segments.stored.parquet.pages import decode_rows
from daskload.segments.stored.segment import StoredSegment


def verify(store: StoredSegment, *, on_progress: Callable[[int], object]) -> None:
    """`on_progress` receives the number of rows in each part that passes."""
    manifest = store.manifest
    if Manifest.read(store.folder).id != manifest.id:
        raise DatasetError(f"{store.folder} was replaced after it was opened; open it again.")
    store.check_sizes()
    for subject in manifest.side_files:
        store.read_side_file(subject)
    first_groups = offsets_of([len(part.row_groups) for part in manifest.parts])
    parts = zip(manifest.parts, first_groups, strict=False)
    for n_rows in in_parallel(lambda p: _verify_part(store, *p), parts, store.default_threads):
        on_progress(n_rows)
    _refuse_strays(store)


def _verify_part(store: StoredSegment, part: Part, first_group: int) -> int:
    file, magic, manifest = store.folder / part.name, bytearray(len(MAGIC)), store.manifest
    with store.blaming(part.name):
        if not file.read_into(magic, 0, lambda read: read == MAGIC):
            raise ValueError("it does not start as a Parquet file does")
        for group, (data, table) in enumerate(store.read_with_arrow(part), first_group):
            rows = decode_rows(data, len(table), manifest.schema.matrices)
            is_placed = store.members.contains(rows.ids) & (store.groups_of(rows.ids) == group)
            if not is_placed.all() or (np.diff(store.positions(rows.ids)) <= 0).any():
                raise ValueError("its rows are not in the order that the manifest states")
            if not all(map(_is_canonical, rows.matrices)):
                raise ValueError("a row's indices do not ascend")
            if _contents(rows) != _contents(from_table(table, manifest.schema)):
                raise ValueError("Arrow reads other rows from it than daskload does")
    return sum(group.n_rows for group in part.row_groups)


def _is_canonical(matrix: Csr) -> bool:
    descents = np.flatnonzero(np.diff(matrix.indices) <= 0) + 1
    return bool(np.isin(descents, matrix.offsets).all())


def _contents(rows: Rows) -> list[bytes]:
    arrays = [rows.ids, *(a for m in rows.matrices for a in (m.offsets, m.indices, m.values))]
    return [array.tobytes() for array in arrays if array is not None]


def _refuse_strays(store: StoredSegment) -> None:
    if store.folder.is_web:  # a web server need not list its folders
        return
    parts = {name for name in store.folder.names() if is_data_file(name) and name[0] != "_"}
    if strays := sorted(parts - store.manifest.file_names):
        raise DatasetError(
            f"The dataset in {store.folder} is whole, but the folder also holds {len(strays)} "
            f"part(s) of an unfinished run, such as {strays[0]}, which other Parquet readers would "
            "take for more rows. Delete them, or write the dataset again with overwrite=True."
        )
