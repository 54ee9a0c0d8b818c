"""svmlight, or LIBSVM: a line for each row, with its labels and then its features."""

from collections.abc import Sequence

from daskload.segments.builtin import FEATURES, LABELS
from daskload.sources.interface import Format, Reading, Shape, Source
from daskload.sources.text.files import SourceFile
from daskload.sources.text.row_lines import count_files, dialect_of, is_binary
from daskload.support.errors import InputError


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    counted = count_files(files, [file.text_start() for file in files], reading, has_features=True)
    if not any(each.total["rows"] for each in counted):
        raise InputError(f"{files[0]} holds no rows. If it was cut short, fetch or write it again.")
    dialect = dialect_of(options, feature_base=1)
    dialect = dialect._replace(is_binary=is_binary(counted, options.n_labels))
    shapes = {FEATURES: Shape(None)}
    if options.n_labels is not None or any(each.total["labels"] for each in counted):
        shapes[LABELS] = Shape(1 if dialect.is_binary else None, has_values=False)
    opened = [(str(each.file), *each.pieces(dialect, options)) for each in counted]
    return [Source(name, n_rows, shapes, pieces) for name, n_rows, pieces in opened]


FORMAT = Format(
    "svmlight",
    (".svm", ".svmlight", ".libsvm"),
    open_files,
    frozenset({"feature_base", "label_base"}),
)
