"""How objects show themselves: notebook cards, progress bars, and the mapping of fields."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from html import escape
from typing import Any, TypeVar

_MOST_ITEMS, _MOST_CHARACTERS = 50, 300
_CARD = (
    "border: 1px solid #8886; border-radius: 6px; line-height: 1.5; max-width: 46rem; "
    "overflow-wrap: anywhere; padding: .6rem .8rem"
)
_ITEM = "display: flex; flex-wrap: wrap; column-gap: 1rem"

Value = TypeVar("Value")


class FieldMap(Mapping[str, Value]):
    """A read-only mapping by field name. Unlike `MappingProxyType`, it can be pickled."""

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


def progress_bar(name: str, total: int, unit: str, *, progress: bool | None) -> Any:
    """Makes a tqdm bar. By default it shows in a terminal or notebook, after a second."""
    disable, delay = (None, 1) if progress is None else (not progress, 0)
    options = {"unit": unit, "unit_scale": True, "disable": disable, "delay": delay}
    return _bar_class()(desc=name, total=total, **options)


@cache
def _bar_class() -> Any:
    from tqdm.auto import tqdm  # not sooner, since in a notebook it imports the widgets

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # its monitor would outlive the bar


def card(title: str, facts: Mapping[str, str], sections: Mapping[str, Mapping[str, str]]) -> str:
    """Renders plain text as an HTML card for a notebook. An empty section is left out.

    Styles are inline and colours inherited, so it suits any theme, and needs no script.
    """
    folds = [_fold(name, items) for name, items in sections.items() if items]
    # Those classes keep a name with dollar signs from being typeset as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_CARD}">'
        f"<b>{_text(title)}</b>{_listed(facts)}{''.join(folds)}</div>"
    )


def _fold(name: str, items: Mapping[str, str]) -> str:
    state = " open" if len(items) <= 12 else ""
    return (
        f'<details{state} style="margin-top: .4rem">'
        f'<summary style="cursor: pointer; display: list-item"><b>{name} ({len(items):,})</b>'
        f"</summary>{_listed(items)}</details>"
    )


def _listed(items: Mapping[str, str]) -> str:
    pairs = list(items.items())[:_MOST_ITEMS]
    if len(items) > _MOST_ITEMS:
        pairs.append(("…", f"{len(items) - _MOST_ITEMS:,} more"))
    return "".join(
        f'<div style="{_ITEM}"><span style="min-width: 7rem; opacity: .8">{_text(name)}</span>'
        f"<span>{_text(value)}</span></div>"
        for name, value in pairs
    )


def _text(text: str) -> str:
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS] + "…"
    return escape(text)
