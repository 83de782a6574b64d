"""The `init` functions of a module's tables."""

import pickle
from collections.abc import Callable
from typing import Any

from torch import Tensor

from opspack.runtime import private

Init = Callable[[Tensor], object]


class Initializers(dict[str, Init | None]):
    """By table. A pickle leaves out those that it cannot hold, such as lambdas, and has `None` for them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Initializers":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Initializers, ({name: init if _pickles(init) else None for name, init in self.items()},)

    def check(self) -> None:
        if lost := [name for name, init in self.items() if init is None]:
            raise RuntimeError(
                f"the init of table {lost[0]!r} could not be pickled with the module, so it cannot be reset; "
                "build the module again, or use a top-level function or a functools.partial as init"
            )


def _pickles(init: Init | None) -> bool:
    try:
        pickle.dumps(init)
    except (pickle.PicklingError, AttributeError, TypeError):
        return False
    return True


def fill(name: str, init: Init | None, table: Tensor) -> None:
    """Refuses an `init` that returns new values and leaves the table alone."""
    assert init is not None
    version = None if table.is_inference() else private.version(table)
    result = init(table)
    other = isinstance(result, Tensor) and result.untyped_storage().data_ptr() != table.untyped_storage().data_ptr()
    if other and (version is None or private.version(table) == version):
        raise ValueError(
            f"init of table {name!r} returned a new tensor and left the table as it was; "
            "fill it in place, as with table.normal_() or table.copy_(values)"
        )
