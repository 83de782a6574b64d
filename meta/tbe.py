"""Fake kernels of the table-batched embedding ops."""

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from opspack.tbe.layout import FLOAT_NAMES, FLOATS, MAX_LOOKUPS, RAW_COLUMNS, Layout
from opspack.tbe.rules import NORM_RULES, RULES, SETTINGS

_BY_NAME = {name: dtype for dtype, name in FLOAT_NAMES.items()}
_INTEGERS = (torch.int32, torch.int64)
_INT32, _FLOAT32 = (torch.int32,), (torch.float32,)


def _fits(sizes: torch.Size, shape: tuple[int | None, ...]) -> bool:
    for size, wanted in zip(sizes, shape, strict=False):
        if wanted is not None and (differs := size != wanted) is not False and guard_or_false(differs):
            return False
    return len(sizes) == len(shape)


def _expect(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int | None, ...], device: torch.device
) -> None:
    """`None` in `shape` stands for any size."""
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}; convert it with .to()")
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} but the tables are on {device}; move it with .to('{device}')")
    sizes = tensor.shape
    if not _fits(sizes, shape):
        spelled = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{spelled}], got {list(sizes)}; flatten or resize it")


def _expect_contiguous(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}; call .contiguous() on it")


def _length(name: str, tensor: Tensor, device: torch.device) -> int:
    """Of a vector of integers."""
    _expect(name, tensor, _INTEGERS, (None,), device)
    return tensor.numel()


def check_weight(weight: Tensor, layout: Layout) -> None:
    _expect("weight", weight, FLOATS, (layout.numel,), weight.device)
    _expect_contiguous(weight=weight)


def _check_count(what: str, count: int) -> None:
    # No guard, which would cap a dynamic size: the real op runs this check too.
    if statically_known_true(count > MAX_LOOKUPS):
        raise ValueError(f"there are {count} {what}, over the limit of {MAX_LOOKUPS:,} at a time; split the batch")


def _check_batch(count: int, bags: int, features: int) -> None:
    if guard_or_false(bags < 0) or statically_known_true(bags % features != 0):
        raise ValueError(
            f"offsets has {bags + 1} entries, but needs {features} x batch + 1 for {features} features; "
            "give the start of every bag, feature by feature, and then the end of the last"
        )
    _check_count("indices", count)
    _check_count("bags in offsets", bags)


def output_shape(
    layout: Layout, indices: Tensor, offsets: Tensor, weights: Tensor | None, device: torch.device
) -> tuple[int, int]:
    """With dynamic tables, `indices` may be located: they are then what `dynamic_find` gives for training."""
    if layout.dynamic and indices.ndim == 2:
        _expect("located indices", indices, _INT32, (3, None), device)
    else:
        _length("indices", indices, device)
    count, bags = indices.shape[-1], _length("offsets", offsets, device) - 1
    features = len(layout.feature_tables)
    _check_batch(count, bags, features)
    if weights is not None:
        if not layout.pooled:
            raise ValueError(
                "per_sample_weights needs pooling 'sum' or 'mean', got 'none'; multiply the output instead"
            )
        _expect("per_sample_weights", weights, (*FLOATS, torch.float64), (count,), device)
    return bags // features if layout.pooled else count, layout.width


def lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    layout = Layout.of(spec)
    check_weight(weight, layout)
    if output_dtype not in _BY_NAME:
        raise TypeError(f"output_dtype must be one of {list(_BY_NAME)}, got {output_dtype!r}")
    shape = output_shape(layout, indices, offsets, per_sample_weights, weight.device)
    return weight.new_empty(shape, dtype=_BY_NAME[output_dtype])


def table_grad(
    output_grad: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    token: Tensor | None,
    spec: str,
    dtype: torch.dtype,
) -> Tensor:
    layout, device = Layout.of(spec), output_grad.device
    _expect(
        "output_grad", output_grad, FLOATS, output_shape(layout, indices, offsets, per_sample_weights, device), device
    )
    return output_grad.new_empty(layout.numel, dtype=dtype)


def weights_grad(output_grad: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, spec: str) -> Tensor:
    layout, device = Layout.of(spec), weight.device
    check_weight(weight, layout)
    result = weight.new_empty(indices.shape[-1:], dtype=torch.float32)
    _expect("output_grad", output_grad, FLOATS, output_shape(layout, indices, offsets, result, device), device)
    return result


def dot(weight: Tensor, indices: Tensor, offsets: Tensor, queries: Tensor, token: Tensor | None, spec: str) -> Tensor:
    if not Layout.of(spec).uses:
        raise ValueError("spec names no table to multiply by; call a module's dot instead")
    return weights_grad(queries, weight, indices, offsets, spec)


def _empty_sorted(like: Tensor, count: int, scaled: bool, tables: int, columns: int) -> tuple[Tensor, Tensor, Tensor]:
    entries = like.new_empty((count, columns), dtype=torch.int32)
    return entries, like.new_empty(count if scaled else 0, dtype=torch.float32), entries.new_empty((tables, 2))


def sort(
    indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, spec: str
) -> tuple[Tensor, Tensor, Tensor]:
    layout = Layout.of(spec)
    rows, width = output_shape(layout, indices, offsets, per_sample_weights, indices.device)
    if layout.unit:
        _check_count(f"pieces of {layout.unit} elements in the output", rows * (width // layout.unit))
    return empty_sorted_for(layout, indices, per_sample_weights)


def is_scaled(layout: Layout, weighted: bool) -> bool:
    return weighted or layout.pooling == "mean"


def empty_sorted_for(layout: Layout, indices: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    scaled, columns = is_scaled(layout, weights is not None), RAW_COLUMNS if indices.ndim == 2 else 2
    return _empty_sorted(indices, indices.shape[-1], scaled, len(layout.tables), columns)


def _check_sorted(lookups: list[Tensor], tables: int | None, device: torch.device, columns: int = 2) -> None:
    entries, scales, segments = lookups
    _expect("entries", entries, _INT32, (None, columns), device)
    _expect("scales", scales, _FLOAT32, (0 if guard_or_false(scales.numel() == 0) else entries.shape[0],), device)
    _expect("segments", segments, _INT32, (tables, 2), device)
    _expect_contiguous(entries=entries, scales=scales, segments=segments)


def _columns(entries: Tensor) -> int:
    return RAW_COLUMNS if entries.ndim == 2 and guard_or_false(entries.shape[1] == RAW_COLUMNS) else 2


def merge(first: list[Tensor], second: list[Tensor], source_shift: int) -> tuple[Tensor, Tensor, Tensor]:
    columns = _columns(first[0])
    _check_sorted(first, None, first[0].device, columns)
    _check_sorted(second, first[2].shape[0], first[0].device, columns)
    count = first[0].shape[0] + second[0].shape[0]
    _check_count("accumulated lookups", count)
    return _empty_sorted(first[0], count, first[1].numel() + second[1].numel() > 0, first[2].shape[0], columns)


def _check_gradient(gradient: list[Tensor], layout: Layout, device: torch.device, columns: int = 2) -> None:
    output_grad, *lookups = gradient[:4]
    _expect("output_grad", output_grad, FLOATS, (None, layout.width), device)
    _check_count("accumulated bags", output_grad.shape[0] * (len(layout.feature_tables) if layout.pooled else 1))
    _check_sorted(lookups, len(layout.tables), device, columns)
    if layout.unit:
        _expect_contiguous(output_grad=output_grad)
    for factor in gradient[4:]:
        _expect("factor", factor, _FLOAT32, (), device)


def norm(gradient: list[Tensor], spec: str, order: float) -> Tensor:
    _check_gradient(gradient, Layout.of(spec), gradient[0].device, _columns(gradient[1]))
    if order not in NORM_RULES:
        raise ValueError(f"order must be one of {list(NORM_RULES)}, got {order}")
    return gradient[0].new_empty((), dtype=torch.float32)


def update(
    weight: Tensor,
    state: list[Tensor],
    gradient: list[Tensor],
    settings: Tensor,
    spec: str,
    rule: str,
    stochastic: bool,
) -> None:
    layout, device = Layout.of(spec), weight.device
    check_weight(weight, layout)
    _check_gradient(gradient, layout, device)
    if rule not in RULES:
        raise ValueError(f"rule must be one of {list(RULES)}, got {rule!r}")
    sizes = [layout.trained_numel] * len(RULES[rule].element_states)
    sizes += [layout.trained_rows] * len(RULES[rule].row_states)
    if len(state) != 1 + len(sizes):
        raise ValueError(f"state must hold the counters and {len(sizes)} more for {rule}, got {len(state)} tensors")
    _expect("counters", state[0], (torch.int64,), (2,), device)
    _expect("settings", settings, (torch.float32 if device.type == "mps" else torch.float64,), (len(SETTINGS),), device)
    _expect_contiguous(counters=state[0], settings=settings)
    for tensor, size in zip(state[1:], sizes, strict=True):
        _expect("state", tensor, _FLOAT32, (size,), device)
        _expect_contiguous(state=tensor)


def mark_rows(flags: Tensor, entries: Tensor, segments: Tensor, spec: str) -> None:
    layout = Layout.of(spec)
    _expect("flags", flags, (torch.bool,), (layout.total_rows,), flags.device)
    _expect("entries", entries, _INT32, (None, 2), flags.device)
    _expect("segments", segments, _INT32, (len(layout.tables), 2), flags.device)
    _expect_contiguous(flags=flags, entries=entries, segments=segments)
