"""Reads label ids from text: a line for each row, with its ids separated by commas or blanks."""

from collections.abc import Sequence

from daskload.core.builtin_fields import FEATURES
from daskload.core.errors import InputError
from daskload.formats.source import Format, Reading, Source
from daskload.formats.svmlight.lines import count_files, dialect_of, label_shape
from daskload.formats.text.files import SourceFile


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    counted = count_files(files, [file.text_start() for file in files], reading, has_features=False)
    # The ids are this source's only matrix, so the options for "features" describe them.
    as_features = dialect_of(options, feature_base=0)
    names = reading.label_names
    n_labels = len(names) if names and options.n_features is None else options.n_features
    shape = label_shape(counted, n_labels, options.feature_base)
    dialect = as_features._replace(
        has_features=0,
        skips_labels=0,
        is_binary=int(shape.n_columns == 1),
        label_base=as_features.feature_base,
        n_labels=as_features.n_features,
    )
    expected = options.expected_rows or ()
    sources = []
    for number, each in enumerate(counted):
        total = each.total
        if total["others"] == total["zeros"] and total["labels"] >= 2 * total["rows"] > 0:
            raise InputError(
                f"{each.file} has several 0s and 1s on each line, so it looks like a column for "
                'each label, not like lists of ids. If so, pass label_format="csv".'
            )
        is_known = len(expected) == len(files)
        blanks = not is_known or each.blanks_are_rows(expected[number], "the features have")
        n_rows, pieces = each.pieces(dialect._replace(blanks_are_rows=int(blanks)), options)
        sources.append(Source(str(each.file), n_rows, {FEATURES: shape}, pieces))
    return sources


FORMAT = Format("ids", (), open_files, frozenset({"feature_base"}))
