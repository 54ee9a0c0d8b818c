"""The progress bar of long operations."""

from functools import cache
from typing import Any


@cache
def _bar_class() -> Any:
    from tqdm.auto import tqdm  # not sooner, since in a notebook it imports the widgets

    return type("Bar", (tqdm,), {"monitor_interval": 0})  # its monitor would outlive the bar


def progress_bar(name: str, total: int, unit: str, *, progress: bool | None) -> Any:
    """With `progress=None`, a bar shows only in a terminal or notebook, and only after a second."""
    disable, delay = (None, 1) if progress is None else (not progress, 0)
    options = {"unit": unit, "unit_scale": True, "disable": disable, "delay": delay}
    return _bar_class()(desc=name, total=total, **options)
