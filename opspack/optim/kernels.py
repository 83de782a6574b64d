"""Launches the step on dense parameters, for many at a time.

These launchers have no plans, which hold too few tensors. They fill the struct from a list, for speed.
"""

import struct
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import cpu, cuda
from opspack.runtime.integers import ceil_div
from opspack.runtime.sources import Define, constants
from opspack.tbe.rules import RULES, Step

_C = constants("optim/dense.h")
_TILE = 2 * _C.kThreads * _C.kPerThread  # The "rows" of a rule that has no use for rows.
_WIDEST_ROW = 2**16  # One block, and one running sum for each lane, serve a row.
_STEP_BYTES = 64

_HEAD = ("settings", "factor", "skip", "limit", "steps", "count")


class Entry(NamedTuple):
    """The fields of `Parameter` in `dense.h` that stay the same from step to step."""

    first_state: int
    second_state: int
    row_state: int
    counters: int
    size: int
    dim: int
    team_bits: int


_PARAMETER = ("weight", "grad", *Entry._fields, "end_block")
_FIELDS = (*_HEAD, *(f"parameters[{i}].{name}" for i in range(_C.kMostParameters) for name in _PARAMETER))


class Parameter(NamedTuple):
    weight: Tensor
    grad: Tensor  # Contiguous, of the weight's shape, and on its device.
    buffers: list[Tensor]  # The counters, the states per element, then the state per row.
    entry: Entry | None  # Without one, the kernels cannot take it.


class Options(NamedTuple):
    """What the parameters of a call share."""

    settings: Tensor
    factor: Tensor | None
    skip: Tensor | None
    rule: str
    limit: float


def as_rows(tensor: Tensor) -> Tensor:
    """A dense parameter's rows lie along its first dimension, so each element of a vector is a row."""
    return tensor.flatten(1) if tensor.ndim > 1 else tensor.reshape(-1, 1)


def row_count(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.ndim else 1


def entry_for(weight: Tensor, buffers: list[Tensor], name: str) -> Entry | None:
    """It depends on the weight's shape and device alone, and holds while the buffers stay where they are."""
    rule, size, rows = RULES[name], weight.numel(), row_count(weight)
    if not size or (size > rows * _WIDEST_ROW and not rule.elementwise):
        return None
    expected = [(2, torch.int64)] + [(size, torch.float32)] * len(rule.element_states)
    for buffer, own in zip(buffers, expected + [(rows, torch.float32)] * len(rule.row_states), strict=True):
        if (buffer.numel(), buffer.dtype) != own or buffer.device != weight.device or not buffer.is_contiguous():
            return None
    counters, *states = map(Tensor.data_ptr, buffers)
    row_state = states.pop() if rule.row_states else 0
    first, second = [*states, 0, 0][:2]
    dim = _TILE if rule.elementwise else size // rows
    team_bits = (min(ceil_div(dim, _C.kPerThread), _C.kThreads) - 1).bit_length()
    return Entry(first, second, row_state, counters, size, dim, team_bits)


def _words(parameters: list[Parameter], options: Options, steps: Tensor | None) -> tuple[list[int], int]:
    """The values of `_FIELDS`, and the number of blocks."""
    settings, factor, skip, room = (0 if tensor is None else tensor.data_ptr() for tensor in (*options[:3], steps))
    words = [settings, factor, skip, *struct.unpack("q", struct.pack("d", options.limit)), room, len(parameters)]
    blocks = 0
    for weight, grad, _, entry in parameters:
        assert entry is not None
        blocks += ceil_div(entry.size, entry.dim * (_C.kThreads >> entry.team_bits))
        words += weight.data_ptr(), grad.data_ptr(), *entry, blocks
    return words + [0] * (len(_FIELDS) - len(words)), blocks


def _batches(parameters: list[Parameter]) -> list[list[Parameter]]:
    return [parameters[i : i + _C.kMostParameters] for i in range(0, len(parameters), _C.kMostParameters)]


def _macros(parameter: Parameter, options: Options) -> dict[str, Define]:
    return {"WEIGHT": parameter.weight.dtype, "GRAD": parameter.grad.dtype, "RULE": options.rule}


def update_on_cuda(parameters: list[Parameter], options: Options) -> None:
    """They are contiguous, each has an entry, and all have the same dtypes."""
    device, macros = options.settings.device, _macros(parameters[0], options)
    count, run = (
        cuda.load_kernel(device, "optim/dense.cu", name, _FIELDS, **macros)
        for name in ("dense_count_steps", "dense_update")
    )
    steps = options.settings.new_empty(_C.kMostParameters * _STEP_BYTES, dtype=torch.uint8)
    for batch in _batches(parameters):
        words, blocks = _words(batch, options, steps)
        count(1, _C.kThreads, *words)
        run(blocks, _C.kThreads, *words)


def update_on_cpu(parameters: list[Parameter], options: Options) -> None:
    run = cpu.load_kernel("optim/dense.cpp", "dense_update", _FIELDS, **_macros(parameters[0], options))
    for batch in _batches(parameters):
        run(*_words(batch, options, None)[0])


@torch.no_grad()
def update_by_formula(parameters: list[Parameter], options: Options) -> None:
    """The reference, which takes any parameter, and does not wait for its device either."""
    settings, factor, skip, name, limit = options
    rule = RULES[name]
    for weight, grad, buffers, _ in parameters:
        kept = [] if skip is None else [(tensor, tensor.clone()) for tensor in (weight, *buffers)]
        (counters, *states), per_element = buffers, len(rule.element_states)
        dtype = torch.promote_types(weight.dtype, torch.float32)
        w, g = as_rows(weight).to(dtype), as_rows(grad).to(dtype)
        g = g if factor is None else g * factor
        g = g if limit == torch.inf else g.clamp(-limit, limit)
        rule.formula(Step.next(settings, counters), w, g, *map(as_rows, states[:per_element]), *states[per_element:])
        if dtype != weight.dtype or w.data_ptr() != weight.data_ptr():  # A subclass may have no address.
            weight.copy_(w.view(weight.shape))
        for tensor, before in kept:
            assert skip is not None
            tensor.copy_(torch.where(skip, before, tensor))
