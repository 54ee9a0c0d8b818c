"""How an object shows itself in a notebook.

Styles are inline and colours inherited, so it suits any theme, and needs no script or trust.
"""

from collections.abc import Mapping
from html import escape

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
