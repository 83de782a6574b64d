"""A kernel's arguments, by the names of its C struct, which the compiler checks them against."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

Fields = Mapping[str, Any]
"""A struct's fields, in order. A dict is an inner struct, and a list or a tuple an array.

Any other field is 8 bytes wide: an int, a tensor, which gives its address, or `None` for a null pointer.
"""


def _leaves(path: str, field: Any) -> Iterator[tuple[str, int]]:
    if isinstance(field, dict):
        for name, inner in field.items():
            yield from _leaves(f"{path}.{name}" if path else name, inner)
    elif isinstance(field, list | tuple):
        for number, inner in enumerate(field):
            yield from _leaves(f"{path}[{number}]", inner)
    else:
        yield path, field.data_ptr() if isinstance(field, Tensor) else 0 if field is None else field


class Packed:
    """The words of a struct. It keeps the tensors among them alive."""

    def __init__(self, fields: Fields) -> None:
        self._fields, self._words = fields, dict(_leaves("", fields))
        self.paths = tuple(self._words)

    def words(self, changed: Fields) -> list[int]:
        words = {**self._words, **dict(_leaves("", changed))} if changed else self._words
        if len(words) != len(self.paths):
            raise TypeError(f"a kernel has no fields {sorted(words.keys() - self._words.keys())}; it has {self.paths}")
        return list(words.values())
