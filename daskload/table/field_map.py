"""What users get wherever there is something for each field."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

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
