"""Imports the libraries that only some features need."""

import importlib
from typing import Any

from daskload.core.errors import DaskloadError


def library(name: str, use: str, *, package: str | None = None) -> Any:
    """Imports a module, or says "`use` only with" its package, and how to install that."""
    package = package or name
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DaskloadError(
            f"{use} only with {package}. Run `pip install {package}`, on workers too."
        ) from None
