"""Tells raw counts from normalised values, and keeps studies of the two kinds apart.

A recipe's "counts" is True if its source began with counts, False if it began with other values,
and CHOSEN if the user named those as `columns=`. Without the key, nothing is known. Its
"counts_at" is another matrix of the file that does hold counts.
"""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from daskload.core.errors import InputError

CHOSEN = "chosen"
CHOOSE_COUNTS = (
    'Convert that study by itself from its counts, which are often columns="raw/X" or '
    'columns="layers/counts"'
)


def are_counts(values: Any) -> bool | None:
    """Tells whether all are whole numbers from 0 up. None if all are zero."""
    values = np.asarray(values, np.float64)
    return bool(np.all((values >= 0) & (values == np.floor(values)))) if values.any() else None


def require_same_scale(recipes: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuses a study of counts beside one that was normalised. Each recipe is by its name."""
    by_kind = {recipe.get("counts"): name for name, recipe in reversed(list(recipes.items()))}
    if True in by_kind and False in by_kind:
        name = by_kind[False]
        refuse_fractions(name, by_kind[True], recipes[name].get("counts_at"))
    if True in by_kind and CHOSEN in by_kind:
        logging.getLogger("daskload").warning(
            "The matrix that columns= chose for %s holds fractions, and %s holds whole counts. If "
            "the first was normalised, their values do not compare.",
            *(by_kind[CHOSEN], by_kind[True]),
        )


def refuse_fractions(name: str, of_counts: str, counts_at: str | None) -> NoReturn:
    cure = 'Find a file with its counts; or, if these values are meant, pass columns="X"'
    if counts_at:
        cure = (
            f'Convert it by itself, with overwrite=True and columns="{counts_at}", which has counts'
        )
    raise InputError(
        f"{name} holds fractions, as if it were normalised, and {of_counts} holds counts. {cure}."
    )
