"""Libraries that only some formats need."""

import importlib
from typing import Any

from daskload.support.errors import DaskloadError


def library(name: str, user: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise DaskloadError(
            f"{user} can be read only with {name}. Run `pip install {name}`, on workers too."
        ) from None
