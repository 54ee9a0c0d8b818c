"""Names the built-in fields: features, labels and row names. The gather and the sort know none."""

from daskload.core.rows import Csr, Rows
from daskload.core.schema import Field, MatrixType, Schema

ROW_ID = "row_id"
FEATURES, LABELS, ROW_NAME = "features", "labels", "row_name"

# A row's true labels that have no column, so that scores can count them as missed. Each stands in
# a column that follows from its name or number, which tells them apart without a list of them.
MISSED_LABELS = "_missed_labels"
N_MISSED_COLUMNS = 2**31 - 1
# A value of -1 in this column of them marks a row that has no answer, which scores leave out.
UNSCORED_COLUMN = N_MISSED_COLUMNS - 1
_PREFIXES = {FEATURES: "feature", LABELS: "label", MISSED_LABELS: "_missed_label"}
RESERVED_NAMES = {ROW_ID, FEATURES, LABELS, MISSED_LABELS, ROW_NAME} | {
    f"{prefix}_{array}" for prefix in _PREFIXES.values() for array in ("indices", "values")
}


def extra_names(schema: Schema) -> list[str]:
    """Lists the fields that the user has named."""
    return [name for name in schema.names if name not in RESERVED_NAMES]


def matrix_names(schema: Schema) -> list[str]:
    """Lists the features, and the labels if there are any."""
    return [name for name in (FEATURES, LABELS) if name in schema]


def features_of(rows: Rows) -> Csr:
    return rows.matrix(FEATURES)


def labels_of(rows: Rows) -> Csr | None:
    return rows.matrix(LABELS) if LABELS in rows.columns else None


def label_type(schema: Schema) -> MatrixType | None:
    return schema.matrix(LABELS) if LABELS in schema else None


def column_names(field: Field) -> list[str]:
    """Names a field's Parquet columns. A matrix has a list of indices and one of values."""
    if not isinstance(field.type, MatrixType):
        return [field.name]
    prefix = _PREFIXES.get(field.name, field.name)
    return [f"{prefix}_indices", f"{prefix}_values"]
