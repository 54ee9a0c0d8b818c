"""The Extreme Classification Repository's text: sizes, then svmlight lines that count from 0."""

from collections.abc import Sequence

from daskload.core.builtin_fields import FEATURES, LABELS
from daskload.core.errors import InputError
from daskload.formats.source import Format, Reading, Shape, Source
from daskload.formats.svmlight.lines import count_files, dialect_of
from daskload.formats.text.files import BARE_CARRIAGE_RETURNS, SourceFile


def open_files(files: Sequence[SourceFile], reading: Reading) -> list[Source]:
    options, headers = reading.options, [_read_header(file) for file in files]
    counted = count_files(files, [start for start, _ in headers], reading, has_features=True)
    has_no = any(each.total["minus_ones"] for each in counted)
    is_binary = has_no and not any(each.total["others"] for each in counted)
    sources = []
    for each, (_, (n_rows, n_features, *n_labels)) in zip(counted, headers, strict=True):
        blanks = each.blanks_are_rows(n_rows, "its header declares", is_strict=options.check_counts)
        dialect = dialect_of(options, feature_base=0)._replace(
            blanks_are_rows=int(blanks), n_features=n_features, n_labels=sum(n_labels)
        )
        shapes = {FEATURES: Shape(n_features)}
        if any(n_labels):
            dialect = dialect._replace(is_binary=int(is_binary))
            shapes[LABELS] = Shape(1 if is_binary else n_labels[0], has_values=False)
        n_found, pieces = each.pieces(dialect, options)
        sources.append(Source(str(each.file), n_found, shapes, pieces))
    return sources


FORMAT = Format(
    "xc", (".xc", ".xc.txt"), open_files, frozenset({"feature_base", "label_base", "check_counts"})
)


def _read_header(file: SourceFile) -> tuple[int, list[int]]:
    """Where the rows start, and the sizes. A file of one matrix has two, and no labels."""
    lines = (line for line in file.lines() if line.text.strip()[:1] not in b"#" or 13 in line.text)
    line = next(lines, None)
    if line and b"\r" in line.text:
        raise file.error(line.start, line.text, BARE_CARRIAGE_RETURNS)
    if line is None:
        raise InputError(f"{file} is empty. It should start with 'rows features labels'.")
    fields = line.text.split()
    if len(fields) not in (2, 3) or not all(f.isdigit() and len(f) < 19 for f in fields):
        problem = "It should start with 'rows features labels'. Without that, it is svmlight."
        raise file.error(line.start, line.text, problem)
    return line.stop, [int(field) for field in fields]
