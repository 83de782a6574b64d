"""Launches `csrc/attention/flash.cpp`."""

import struct

from torch import Tensor

from opspack.attention.kernels.problem import Grads, Problem, batch_fields
from opspack.runtime import cpu, pages
from opspack.runtime.fields import Fields


def _strided(tensor: Tensor | None) -> Fields:
    if tensor is None:
        return dict.fromkeys(("data", "row_stride", "head_stride", "width"))
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    return {"data": tensor, "row_stride": tensor.stride(0), "head_stride": tensor.stride(1), "width": tensor.shape[2]}


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


def _run(name: str, problem: Problem, log_sums: Tensor, deltas: Tensor | None, **tensors: Tensor | None) -> None:
    fields = {
        **{own: _strided(getattr(problem, own)) for own in "qkv"},
        **{own: _strided(tensors.get(own)) for own in ("out", "grad", "q_grad", "k_grad", "v_grad")},
        "log_sums": log_sums,
        "deltas": deltas,
        "heads": problem.q.shape[1],
        "behind": problem.behind,
        "ahead": problem.ahead,
        "scale": _bits(problem.scale),
        "divisor": _bits(problem.divisor),
        "batch": batch_fields(problem.keys, problem.queries, problem.targets, problem.context),
    }
    cpu.kernel("attention/flash.cpp", name, fields, DTYPE=problem.q.dtype, SOFTMAX=problem.softmax)()


def attend(problem: Problem, out: Tensor, log_sums: Tensor) -> None:
    _run("attend", problem, log_sums, None, out=pages.for_result(out))


def differentiate(problem: Problem, grad: Tensor, out: Tensor | None, log_sums: Tensor, grads: Grads) -> None:
    q_grad, k_grad, v_grad = map(pages.for_result, grads)
    deltas = log_sums.new_empty(log_sums.shape)
    _run("differentiate", problem, log_sums, deltas, out=out, grad=grad, q_grad=q_grad, k_grad=k_grad, v_grad=v_grad)
