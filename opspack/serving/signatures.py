"""Describes the tensors that a program or a call takes, for `csrc/serving/signature.h` to check."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_UNBOUNDED = 2**63 - 1


class Wanted(NamedTuple):
    name: str
    dtype: torch.dtype
    device: torch.device
    shape: Sequence[Hashable]
    """Ints, and expressions or names for the sizes that are dynamic."""

    @staticmethod
    def like(name: str, example: Tensor) -> "Wanted":
        return Wanted(name, example.dtype, example.device, tuple(map(size_of, example.shape)))


def size_of(size: Any) -> Any:
    """An int, or the sympy expression of a dynamic size."""
    if not isinstance(size, torch.SymInt):
        return size
    return int(size.node.expr) if size.node.expr.is_number else size.node.expr


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _linear(size: Any) -> tuple[Hashable, int, int]:
    """`(symbol, factor, offset)`, as a `Dim` is derived from another. Any other expression is its own symbol."""
    offset, rest = size.as_coeff_Add()
    factor, symbol = rest.as_coeff_Mul()
    is_derived = symbol.is_Symbol and factor.is_Integer and offset.is_Integer
    return (symbol, int(factor), int(offset)) if is_derived else (size, 1, 0)


def describe(tensors: Sequence[Wanted], ranges: Mapping[Any, Any] | None = None) -> dict[str, Any]:
    """With an exported program's `ranges`, its derived sizes and its bounds are checked too."""
    bounds: dict[Hashable, tuple[int, int]] = {}
    described = []
    for name, dtype, device, shape in tensors:
        sizes, limits = [], dict[str, None]()
        for size in shape:
            if isinstance(size, int):
                sizes.append({"symbol": 0, "factor": 0, "offset": size})
                continue
            symbol, factor, offset = (size, 1, 0) if ranges is None else _linear(size)
            least, most = bounds.setdefault(symbol, _bounds((ranges or {}).get(symbol)))
            if (least, most) != (0, _UNBOUNDED):
                limits[f", with {symbol} from {least}" + (f" to {most}" if most < _UNBOUNDED else " up")] = None
            sizes.append({"symbol": list(bounds).index(symbol), "factor": factor, "offset": offset})
        text = f"{dtype_name(dtype)} [{', '.join(map(str, shape))}] on {device.type}{''.join(limits)}"
        about = {"name": name, "text": text, "dtype": dtype_name(dtype), "on_gpu": device.type == "cuda"}
        described.append({**about, "sizes": sizes})
    return {"tensors": described, "symbols": [{"least": least, "most": most} for least, most in bounds.values()]}


def _bounds(allowed: Any) -> tuple[int, int]:
    """torch writes a least size of 2 for one that it has only assumed not to be 0 or 1, and does not check that."""
    if allowed is None:
        return 0, _UNBOUNDED
    return int(allowed.lower) if allowed.lower > 2 else 0, int(min(allowed.upper, _UNBOUNDED))
