"""The progress bar of long operations."""

from typing import Any

from tqdm import tqdm


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # its monitor thread would outlive the bar


def progress_bar(name: str, total: int, unit: str, *, progress: bool | None) -> Any:
    """With `progress=None`, a bar shows only on a terminal, and only after a second."""
    disable, delay = (None, 1) if progress is None else (not progress, 0)
    return _Bar(desc=name, total=total, unit=unit, unit_scale=True, disable=disable, delay=delay)
