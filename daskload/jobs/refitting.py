"""Keeps `transform` from fitting one recipe on the training rows, and again on the test rows.

Fitting returns new steps and leaves the recipe unfitted, where scikit-learn fits in place. So a
recipe that is passed a second time would learn other columns and scales, and nothing would show it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from daskload.core.errors import InputError
from daskload.dataset.view import View
from daskload.steps.base import Step

# For each unfitted step that is still in use: the rows that it has served to fit, and their name.
_FITTED_ON: WeakKeyDictionary[Step, dict[tuple[str, str], str]] = WeakKeyDictionary()


def note_fitting(steps: Sequence[Step], view: View) -> None:
    """Remember that the unfitted ones among these steps have been fitted on the view."""
    name = f"{view.n_rows:,} rows of {view.segment.name}"
    for step in steps:
        if not step.is_fitted:
            _FITTED_ON.setdefault(step, {})[view.segment.id, view.id] = name


@contextmanager
def fitting_once(steps: Sequence[Step], view: View) -> Iterator[None]:
    """Refuse steps that have been fitted on other rows only. A job that fails does not count."""
    for step in steps:
        earlier = _FITTED_ON.get(step)
        if earlier and (view.segment.id, view.id) not in earlier:
            first, *_ = earlier.values()
            raise InputError(
                f"{step} was fitted on {first}, and transform would fit it anew on other rows, "
                "which gives other columns or scales. To treat both alike, pass the fitted steps: "
                "the first result's .steps, or what steps.fit returned. To fit on these rows, pass "
                "steps.fit(dataset, recipe)."
            )
    yield
    note_fitting(steps, view)
