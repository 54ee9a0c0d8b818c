"""Defines the public functions that run as jobs. Each checks its arguments and calls its job.

A job is imported only when it is called, so that `import daskload` loads neither Dask nor the
readers of formats.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, overload

from numpy.typing import DTypeLike

from daskload.core.arguments import field_or_false, flag, optional_whole_number, whole_number
from daskload.core.bijection import RowOrder
from daskload.dataset.dataset import Dataset
from daskload.dataset.encoder import Encoder
from daskload.dataset.opening import open_dataset, view_of
from daskload.dataset.view import View
from daskload.formats.tables.column_choice import Columns
from daskload.formats.tables.field_specs import Fields
from daskload.jobs.runner.refusals import showing_refusal
from daskload.steps.base import Step, Steps
from daskload.steps.serialization import as_steps
from daskload.steps.statistics import Stats
from daskload.storage.location import Location, Url

if TYPE_CHECKING:
    from daskload.jobs.dask_arrays import DaskArrays


def convert(
    source: Any,
    dest: Url,
    *,
    like: Dataset | Encoder | Url | None = None,
    labels: Any = None,
    format: str | None = None,
    label_format: str | None = None,
    transpose: bool | None = None,
    transpose_labels: bool | None = None,
    n_features: int | None = None,
    n_labels: int | None = None,
    dtype: DTypeLike | None = None,
    feature_base: int | None = None,
    label_base: int | None = None,
    columns: Columns | None = None,
    label_columns: Columns | None = None,
    feature_names: Sequence[str] | Url | None = None,
    feature_ids: str | Sequence[str] | os.PathLike[str] | Literal[False] | None = None,
    label_names: Sequence[str] | Url | None = None,
    align: Literal["union", "intersection"] | Sequence[str] | os.PathLike[str] | None = None,
    fields: Fields | bool | None = None,
    file_field: str | None = None,
    rows: str | None = None,
    order: str | Mapping[str, str] | None = None,
    header: bool | Sequence[str] | None = None,
    delimiter: str | None = None,
    decimal: Literal[".", ","] | None = None,
    compression: str | None = "infer",
    check_counts: bool = True,
    groups: str | Literal[False] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    scheduler: Any = None,
    scratch: Url | None = None,
    progress: bool | None = None,
    range_bytes: int | None = None,
    part_bytes: int | None = None,
    row_group_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Turn a sparse matrix, and its labels, into a shuffled Parquet dataset in bounded memory.

    If `dest` already holds the result of the same sources and options, it is returned as it is.
    A run that was killed is taken up where it stopped.

    Args:
        source: A path or URL, a glob or list of them (stacked by rows); an array; or a pandas or
            Arrow table.
        dest: The dataset's folder, as a path or any fsspec URL.
        like: A `Dataset`, a view, an `Encoder`, or the address of either. The source is read by
            that one's keywords, into its columns, label ids and category codes. A keyword that you
            give as well overrides its own, as when a column was renamed. No steps are applied.
        labels: A matrix with a row for each row of `source`, given in any of the same ways; or a
            1-D array of ids; or a text file with a line of ids for each row.
        format: "mtx", "svmlight", "xc", "10x", "anndata", "zarr", "parquet", "csv", "jsonl",
            "arrow" or "npz". By default it is recognised from the file's name or its first bytes.
        label_format: The format of `labels`. It may also be "ids", for lines of label ids.
        transpose: Take the source's columns as the dataset's rows.
        transpose_labels: Take the columns of `labels` as the dataset's rows.
        n_features: The number of features. By default it is the source's width or, where that is
            not stated, follows from the largest index. It may widen a source, but not narrow it.
        n_labels: The number of labels, which is found in the same way. With 1, a column of 0 and 1
            is a single label that says yes or no.
        dtype: The type of the features' values: "float32", which is the default, "float64" or
            "int64". A value that it would spoil is refused.
        feature_base: 0 or 1: what the source's indices count from, if that is not usual for its
            format.
        label_base: 0 or 1: what the labels' ids count from.
        columns: Which columns of a table, or which AnnData matrix, are features; `[]` for none.
            `{"words": column}` counts the words of a text, `{"indices": column}` gives each string
            a column, and `{"hash": columns, "n_columns": n}` hashes strings. Each can stand alone
            or in a list.
        label_columns: Which are the labels: a column of ids or of names, or one for each label.
            `{"indices": column, "separator": "|"}` reads several names from a cell.
        feature_names: A name for each feature, as a list or a file with one on each line. For
            words or strings, it is the vocabulary, and all others are dropped.
        feature_ids: An id for each feature, by which other sources are matched to it: the name of a
            column of AnnData's `var`, a list, or the `Path` of a file. False gives no ids. By
            default they are where Cell Ranger, CELLxGENE and scanpy keep them.
        label_names: A name for each label, given likewise. If the source's labels are text, a
            label's id is its place in this list. Any other label is refused.
        align: Stacks AnnData, 10x or CSV files whose features differ: "union", "intersection", or
            the names to keep, as a list or as the `Path` of a file with one on each line. A union
            is sorted, unless all files have the same list. An intersection keeps the first file's
            order.
        fields: What else to keep for each row: a list of the source's columns, or a dict from
            names to specifications. The manual's page on fields lists those. True keeps every
            plain column of `obs`, or those of a table that are neither features nor labels. In a
            dict, `"*": True` keeps all others.
        file_field: The name of a category field that tells each row's file or folder. A name is the
            path from the folder that holds all the sources.
        rows: For a log, the column with each line's key, such as a user. The lines that share a
            key become one row, which has the key as its name. Rows are in the order of their keys.
        order: The column of numbers or times that orders a row's lines, for its sequences. Ties
            stay in source order. `{"time": column, "format": ...}` reads times that are text.
        header: Whether a CSV file, or a list of genes or cells, starts with a line of column
            names, where the file itself does not show it. For a CSV file that has none, it may be
            the list of its columns' names.
        delimiter: The character between a CSV file's cells, where the file itself does not show
            it. " " stands for any run of blanks.
        decimal: "." or ",": a CSV file's decimal mark, where its numbers could be read either way.
        compression: An fsspec codec, or None; by default, the file's suffix decides.
        check_counts: Refuse a file with more or fewer entries than its header declares.
        groups: A field or a column, such as the query. The rows that share its value are stored
            together, in source order, and `shuffle` moves whole groups. False declines the groups
            of `like`.
        shuffle: Store the rows in a random order, so that batches are well mixed.
        seed: Chooses that order.
        overwrite: Replace any dataset at `dest`. It stays whole until the new one is complete.
        scheduler: "threads", "processes", "synchronous", a Dask Client, or a scheduler's address.
            By default the active Client, else threads.
        scratch: A folder for temporary files. By default they go under `dest`; or, when one
            machine writes to remote storage, in its temporary folder.
        progress: Show progress bars. By default, on a terminal and for long runs.
        range_bytes: How many bytes of text one task parses. By default it follows `part_bytes`.
        part_bytes: How much one task sorts into a Parquet file, at 16 bytes an entry. The task
            needs up to three times this much memory. By default it follows from the size of the
            source and the memory of the workers. Only a value under eight row groups changes
            where those begin.
        row_group_bytes: The size in memory of a row group, which is what a loader reads at once.
            By default it is 4 MiB.
        storage_options: Passed to fsspec for `dest` and `scratch`, and for an address in `like`.
        source_options: Passed to fsspec for `source` and `labels`.

    Raises:
        InputError: A source cannot be read as it stands.
        DatasetError: Another dataset, or another writer, is in the way.

    Example:
        >>> pets = daskload.convert("pets.parquet", "out", columns=["a", "b"], label_columns="kind")
        >>> len(pets), pets.feature_names, pets.label_names
        (4, ['a', 'b'], ['cat', 'dog'])
    """
    from daskload.jobs.convert import job
    from daskload.jobs.convert.options import ConvertOptions

    with showing_refusal(scheduler, "convert", source, dest):
        options = ConvertOptions(
            like=like,
            labels=labels,
            format=format,
            label_format=label_format,
            transpose=transpose,
            transpose_labels=transpose_labels,
            n_features=n_features,
            n_labels=n_labels,
            dtype=dtype,
            feature_base=feature_base,
            label_base=label_base,
            columns=columns,
            label_columns=label_columns,
            feature_names=feature_names,
            feature_ids=feature_ids,
            label_names=label_names,
            align=align,
            fields=fields,
            file_field=file_field,
            rows=rows,
            order_by=order,
            header=header,
            delimiter=delimiter,
            decimal=decimal,
            compression=compression,
            check_counts=check_counts,
            groups=groups,
            shuffle=shuffle,
            seed=seed,
            overwrite=overwrite,
            scheduler=scheduler,
            scratch=scratch,
            progress=progress,
            range_bytes=range_bytes,
            part_bytes=part_bytes,
            row_group_bytes=row_group_bytes,
            storage_options=storage_options,
            source_options=source_options,
        )
        segment = job.convert(source, dest, options)
    return Dataset(View(segment))


def open_parquet(
    url: Url | Sequence[Url],
    *,
    like: Dataset | Encoder | Url | None = None,
    columns: Columns | None = None,
    label_columns: Columns | None = None,
    fields: Fields | bool | None = None,
    n_features: int | None = None,
    n_labels: int | None = None,
    dtype: DTypeLike | None = None,
    feature_base: int | None = None,
    label_base: int | None = None,
    feature_names: Sequence[str] | Url | None = None,
    label_names: Sequence[str] | Url | None = None,
    file_field: str | None = None,
    row_group_bytes: int | None = None,
    scheduler: Any = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Another program's Parquet or Delta table as a `Dataset`, where it lies. Nothing is written.

    It has the rows that `convert` would store. Opening reads only the files' footers, unless
    categories, the labels' names or a width must be looked for. Rows are checked as they are
    loaded. The keywords that are not listed here are as in `convert`.

    Args:
        url: A file, a folder of parts or partitions, a Delta table, or a glob or list of those.
        row_group_bytes: The decoded size of the slices in which a large row group is read.
        scheduler: Where any search for categories or widths runs.
        storage_options: Passed to fsspec for `url`.

    Raises:
        InputError: The table cannot be read as it stands.

    Example:
        >>> pets = daskload.open_parquet("pets.parquet", columns=["a", "b"], label_columns="kind")
        >>> len(pets), pets.n_features, pets.n_labels
        (4, 2, 2)
    """
    from daskload.jobs import open_parquet as job
    from daskload.jobs.convert.options import ConvertOptions

    urls = [url] if isinstance(url, str | os.PathLike) else url
    if not isinstance(urls, list | tuple) or not all(
        isinstance(u, str | os.PathLike) for u in urls
    ):
        raise TypeError(f"open_parquet takes an address or a list of them, not {url!r:.80}.")
    with showing_refusal(scheduler, "open", url):
        options = ConvertOptions(
            like=like,
            format="parquet",
            columns=columns,
            label_columns=label_columns,
            fields=fields,
            n_features=n_features,
            n_labels=n_labels,
            dtype=dtype,
            feature_base=feature_base,
            label_base=label_base,
            feature_names=feature_names,
            label_names=label_names,
            file_field=file_field,
            row_group_bytes=row_group_bytes,
            scheduler=scheduler,
            progress=progress,
            storage_options=storage_options,
            source_options=storage_options,
        )
        segment = job.open_parquet(urls, options)
    return Dataset(View(segment))


def add_fields(
    dataset: Dataset | Url,
    table: Any,
    *,
    fields: Fields | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    scratch: Url | None = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
    source_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Give a stored dataset more fields, in bounded memory. Returns the dataset with them.

    No part is rewritten, and checkpoints and open readers stay valid. If the same fields were
    already added from the same table, nothing is done. `scheduler`, `scratch` and `progress` are
    as in `convert`.

    Args:
        dataset: A `Dataset` or a dataset's URL. Given a view, this returns the same view, and the
            dataset's other rows get nulls. A concatenation's members are changed one by one,
            and a rerun does the rest.
        table: A pandas or Arrow table, a dict of arrays, or the address of Parquet or CSV files.
            Rows match by a `row_id` column if there is one, and else by position in source order.
            In a dict, a two-dimensional array is a vector, and a SciPy matrix is a matrix.
        fields: Which columns to add, and as what, as in `convert`. By default, all.
        overwrite: Replace fields of the same names.
        storage_options: Passed to fsspec for a dataset's URL, and for `scratch`.
        source_options: Passed to fsspec for `table`.

    Raises:
        InputError: The table cannot be read, or does not match the rows.
        DatasetError: A field of that name, or another writer, is in the way.

    Example:
        >>> older = daskload.add_fields(dataset, {"age": [3, 1, 4, 1]})
        >>> older.table(["age"])["age"].to_pylist()
        [3, 1, 4, 1]
    """
    from daskload.jobs.add_fields import job
    from daskload.jobs.add_fields.request import AddFieldsRequest

    with showing_refusal(scheduler, "add fields from", table, dataset):
        if isinstance(dataset, str | os.PathLike):
            dataset = open_dataset(dataset, storage_options=storage_options)
        view = view_of(dataset)
        segment = job.add_fields(
            AddFieldsRequest.of(view, table, fields, source_options),
            None if scratch is None else Location.parse(scratch, storage_options),
            overwrite=flag("overwrite", overwrite),
            scheduler=scheduler,
            progress=progress,
        )
    return Dataset(View(segment, None if view.is_whole else view.row_set), dataset._steps)


@overload
def stats(
    dataset: Dataset | Url, *, by: None = None, scheduler: Any = None, progress: bool | None = None
) -> Stats: ...


@overload
def stats(
    dataset: Dataset | Url,
    *,
    by: str | Sequence[str],
    scheduler: Any = None,
    progress: bool | None = None,
) -> dict[Any, Stats]: ...


def stats(
    dataset: Dataset | Url,
    *,
    by: str | Sequence[str] | None = None,
    scheduler: Any = None,
    progress: bool | None = None,
) -> Stats | dict[Any, Stats]:
    """Count a dataset's features, labels and row lengths in one pass. Returns a `Stats`.

    `scheduler` and `progress` are as in `convert`.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL.
        by: The name of a field of categories, integers or booleans. The result is then a dict with
            the `Stats` of each value that occurs. Rows without a category are under None.
            A list of fields gives a tuple of their values as each key.
            The number of values times the number of columns may be up to 2^24.

    Example:
        >>> daskload.stats(dataset).label_counts.tolist()
        [3, 1]
        >>> daskload.stats(dataset, by="site")["y"].label_counts.tolist()
        [2, 0]
    """
    from daskload.jobs import stats as job

    with showing_refusal(scheduler, "stats of", dataset):
        return job.stats(view_of(dataset), by, scheduler=scheduler, progress=progress)


def fit(
    dataset: Dataset | Url, recipe: Steps, *, scheduler: Any = None, progress: bool | None = None
) -> list[Step]:
    """Fit steps on a dataset, and return them as a new list. Nothing is written.

    `scheduler` and `progress` are as in `daskload.convert`.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL: usually the training rows.
        recipe: A list of steps. Each is fitted on what the ones before it give.

    Example:
        >>> fitted = steps.fit(dataset, [steps.Log1p(), steps.Tfidf()])
        >>> loader = Loader(dataset, 2, steps=fitted)
        >>> [step.is_fitted for step in fitted]
        [True, True]
    """
    from daskload.jobs import stats as job

    with showing_refusal(scheduler, "fit steps on", dataset):
        return job.fit(view_of(dataset), as_steps(recipe), scheduler=scheduler, progress=progress)


def save(
    dataset: Dataset | Url,
    dest: Url,
    *,
    groups: str | Literal[False] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    overwrite: bool = False,
    scheduler: Any = None,
    scratch: Url | None = None,
    progress: bool | None = None,
    part_bytes: int | None = None,
    row_group_bytes: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Write a view, a concatenation or a Parquet table as one stored dataset, in bounded memory.

    It keeps the row ids, names, fields and fitted steps, and is split as the original would be.
    Categories keep their codes, but one that only left-out rows have loses its text. A rerun finds
    it done. The keywords that are not listed here are as in `convert`.

    A field that only some members have is null in the others' rows, as with `concat`'s
    `keep_fields`. All must have any time.

    Args:
        dataset: A `Dataset`, a view of one, or a URL or glob.
        dest: The new dataset's folder.
        groups: A field. The rows that share its value are stored together. By default the copy
            keeps the groups that `dataset` has, and with False it has none.
        shuffle: Store the rows in a new random order. Otherwise they go by their ids.

    Example:
        >>> daskload.save(dataset.select([1, 3]), "some").row_ids.tolist()
        [1, 3]
    """
    from daskload.jobs.transform import job

    with showing_refusal(scheduler, "save", dataset, dest):
        seed = whole_number("seed", seed, minimum=0)
        segment = job.save(
            view_of(dataset),
            Location.parse(dest, storage_options),
            RowOrder("feistel", seed) if flag("shuffle", shuffle) else RowOrder("identity"),
            groups=field_or_false("groups", groups),
            scratch=None if scratch is None else Location.parse(scratch, storage_options),
            part_bytes=optional_whole_number("part_bytes", part_bytes, minimum=1),
            row_group_bytes=optional_whole_number("row_group_bytes", row_group_bytes, minimum=1),
            overwrite=flag("overwrite", overwrite),
            scheduler=scheduler,
            progress=progress,
        )
    return Dataset(View(segment), dataset._steps if isinstance(dataset, Dataset) else None)


def transform(
    dataset: Dataset | Url,
    dest: Url,
    steps: Steps,
    *,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Dataset:
    """Fit steps on a dataset and write the result as a new one, in bounded memory.

    Rows keep their ids, names, fields and stored order; a concatenation's are shuffled together,
    as by `save`. A rerun finds it done. The keywords that are not listed here are as in `convert`.

    Scaling an int64 dataset gives float64.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL.
        dest: The new dataset's folder.
        steps: From `daskload.steps`, or functions from a SciPy CSR block of features to a matrix
            of as many rows. Fitted steps, such as a result's `.steps`, are not fitted again.
            Unfitted ones that have served for other rows are refused.

    Example:
        >>> scaled = daskload.transform(dataset, "scaled", [steps.MaxAbsScale()])
        >>> scaled.to_scipy()[0].toarray()[:, 0].tolist()
        [0.5, 0.0, 1.0, 0.0]
    """
    from daskload.jobs.refitting import fitting_once
    from daskload.jobs.transform import job

    with showing_refusal(scheduler, "transform", dataset, dest):
        view = view_of(dataset)
        overwrite = flag("overwrite", overwrite)
        recipe = as_steps(steps)
        folder = Location.parse(dest, storage_options)
        with fitting_once(recipe, view):
            segment, fitted = job.transform(
                view, folder, recipe, overwrite=overwrite, scheduler=scheduler, progress=progress
            )
    return Dataset(View(segment), fitted)


def export(
    dataset: Dataset | Url,
    dest: Url,
    format: str,
    *,
    features: bool = True,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: bool | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write a dataset or view for other tools, in bounded memory. Returns the files' addresses.

    A warning names any fields that the format cannot hold. The keywords that are not listed here
    are as in `convert`.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL.
        dest: A folder; for Zarr, the store; for h5ad, the file. Nothing there is touched until all
            is written.
        format: "mtx", "svmlight", "xc", "h5ad", "zarr", "webdataset" or "tfrecord". An `.h5ad`
            has its rows in source order.
        features: False leaves `X` out of an h5ad or Zarr export. All else stays.
        overwrite: Replace an earlier export in this format. Other files are never replaced.

    Example:
        >>> [url.split("/")[-1] for url in daskload.export(dataset, "out", "mtx")]
        ['features.mtx', 'labels.mtx']
    """
    from daskload.jobs.export import job

    with showing_refusal(scheduler, "export", dataset, dest):
        view = view_of(dataset)
        folder = Location.parse(dest, storage_options)
        overwrite = flag("overwrite", overwrite)
        has_features = flag("features", features)
        return job.export(
            view,
            folder,
            format,
            has_features=has_features,
            overwrite=overwrite,
            scheduler=scheduler,
            progress=progress,
        )


def to_dask(dataset: Dataset | Url) -> DaskArrays:
    """A dataset as lazy Dask arrays.

    The result has `features`, `labels`, `row_ids` and `fields`, and also unpacks as `X, Y`. The
    matrices have `sparse.COO` chunks. Rows come in stored order, which is shuffled unless the
    dataset was converted with `shuffle=False`. Match them to the source by `row_ids`.

    Args:
        dataset: A `Dataset`, a view of one, or a dataset's URL.

    Example:
        >>> daskload.to_dask(dataset).features.sum(axis=0).compute().todense().tolist()
        [3.0, 9.0]
    """
    from daskload.jobs import dask_arrays

    return dask_arrays.to_dask(view_of(dataset))
