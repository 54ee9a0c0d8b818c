"""How objects show themselves: notebook cards, progress bars, and the mapping of fields."""

from collections.abc import Iterator, Mapping
from functools import cache
from html import escape
from typing import Any, TypeVar

# How an object shows itself in a notebook.
#
# Styles are inline and colours inherited, so it suits any theme, and needs no script or trust.

_MOST_ITEMS, _MOST_CHARACTERS = 50, 300
_CARD = (
    "border: 1px solid #8886; border-radius: 6px; line-height: 1.5; max-width: 46rem; "
    "overflow-wrap: anywhere; padding: .6rem .8rem"
)
_ITEM = "display: flex; flex-wrap: wrap; column-gap: 1rem"


def card(title: str, facts: Mapping[str, str], sections: Mapping[str, Mapping[str, str]]) -> str:
    """All of these are plain text. An empty section is left out."""
    folds = (
        f'<details{" open" * (len(items) <= 12)} style="margin-top: .4rem">'
        f'<summary style="cursor: pointer; display: list-item"><b>{name} ({len(items):,})</b>'
        f"</summary>{_listed(items)}</details>"
        for name, items in sections.items()
        if items
    )
    # Those classes keep a name with dollar signs from being typeset as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_CARD}">'
        f"<b>{_text(title)}</b>{_listed(facts)}{''.join(folds)}</div>"
    )


def _listed(items: Mapping[str, str]) -> str:
    pairs = list(items.items())[:_MOST_ITEMS]
    pairs += [("…", f"{len(items) - _MOST_ITEMS:,} more")] * (len(items) > _MOST_ITEMS)
    return "".join(
        f'<div style="{_ITEM}"><span style="min-width: 7rem; opacity: .8">{_text(name)}</span>'
        f"<span>{_text(value)}</span></div>"
        for name, value in pairs
    )


def _text(text: str) -> str:
    return escape(text[:_MOST_CHARACTERS] + "…" * (len(text) > _MOST_CHARACTERS))


# The progress bar of long operations.


@cache
def _bar_class() -> Any:
    from tqdm.auto import tqdm  # not sooner, since in a notebook it imports the widgets

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # its monitor would outlive the bar


def progress_bar(name: str, total: int, unit: str, *, progress: bool | None) -> Any:
    """With `progress=None`, a bar shows only in a terminal or notebook, and only after a second."""
    disable, delay = (None, 1) if progress is None else (not progress, 0)
    options = {"unit": unit, "unit_scale": True, "disable": disable, "delay": delay}
    return _bar_class()(desc=name, total=total, **options)


# What users get wherever there is something for each field.

Value = TypeVar("Value")


class FieldMap(Mapping[str, Value]):
    """Read-only, and unlike `MappingProxyType` it can be pickled."""

    def __init__(self, values: Mapping[str, Value], hint: str = "") -> None:
        self._values, self._hint = values, hint

    def __getitem__(self, name: str) -> Value:
        if name not in self._values:
            raise KeyError(f"There is no field {name!r} among {list(self)}.{self._hint}")
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)


def batch_fields(values: Mapping[str, Value]) -> FieldMap[Value]:
    hint = (
        " A loader's fields= chooses them, and by default leaves out text. An encoder leaves out "
        "text, and any field whose columns the records lack."
    )
    return FieldMap(values, hint)
