"""Reads the Extreme Classification Repository's text: sizes, then svmlight lines from index 0."""

from collections.abc import Sequence
from typing import NamedTuple

from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.formats.source import Format, Reading, Shape, Source
from daskload.formats.svmlight.lines import count_files, dialect_of
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, SourceFile


class _Sizes(NamedTuple):
    """What a file's header declares."""

    body_start: int
    n_rows: int
    n_features: int
    n_labels: int = 0  # a file of one matrix has none


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options = reading.options
    headers = [_read_header(file) for file in files]
    counted = count_files(files, [h.body_start for h in headers], reading, has_features=True)
    has_minus_ones = any(each.total["minus_ones"] for each in counted)
    is_binary = has_minus_ones and not any(each.total["others"] for each in counted)
    sources = []
    for each, (_, n_rows, n_features, n_labels) in zip(counted, headers, strict=True):
        blanks = each.blanks_are_rows(n_rows, "its header declares", is_strict=options.check_counts)
        dialect = dialect_of(options, feature_base=0)._replace(
            blanks_are_rows=int(blanks), n_features=n_features, n_labels=n_labels
        )
        shapes = {FEATURES: Shape(n_features)}
        if n_labels:
            dialect = dialect._replace(is_binary=int(is_binary))
            shapes[LABELS] = Shape(1 if is_binary else n_labels, has_values=False)
        n_found, pieces = each.pieces(dialect, options)
        sources.append(Source(str(each.file), n_found, shapes, pieces))
    return sources


FORMAT = Format(
    "xc", (".xc", ".xc.txt"), open_files, frozenset({"feature_base", "label_base", "check_counts"})
)


def _read_header(file: SourceFile) -> _Sizes:
    for line in file.lines():
        if b"\r" in line.text:
            raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
        if line.text.strip() and not line.text.lstrip().startswith(b"#"):
            break
    else:
        raise InputError(f"{file} is empty. It should start with 'rows features labels'.")
    fields = line.text.split()
    if len(fields) not in (2, 3) or not all(f.isdigit() and len(f) < 19 for f in fields):
        problem = "It should start with 'rows features labels'. Without that, it is svmlight."
        raise file.error(line.start, line.text, problem)
    return _Sizes(line.stop, *map(int, fields))
