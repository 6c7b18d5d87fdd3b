"""Dataclasses that are quick to define and to build.

Those of the standard library compile six methods each, which was a quarter of the time to import
the client, and frozen ones take three times as long to build. These share all methods but
`__init__`, and are frozen only to the type checker.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(kind: type[_T]) -> type[_T]:
    kind.__doc__ = kind.__doc__ or kind.__name__  # Or `dataclass` would work out a signature.
    made: Any = dataclass(kind, slots=True, repr=False, eq=False)
    made.__eq__, made.__hash__, made.__repr__ = _equal, _hash, _show
    return made  # type: ignore[no-any-return]


def _items(self: Any) -> list[object]:
    return [getattr(self, name) for name in self.__match_args__]


def _equal(self: Any, other: object) -> bool:
    return _items(self) == _items(other) if type(self) is type(other) else NotImplemented


def _hash(self: Any) -> int:
    return hash(tuple(_items(self)))


def _show(self: Any) -> str:
    shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self.__match_args__)
    return f"{type(self).__name__}({shown})"
