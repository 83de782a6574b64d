"""Averages the gradient of one weight over the ranks, into the same bits and the same form on each.

Each rank gathers all ranks' parts in rank order, and gives them the factor 1 / ranks. The update kernel adds in a fixed
order, so equal parts give equal tables. If any rank's gradient is no longer in parts, all are all-reduced instead.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from opspack.distributed.ranks import Ranks, Shape, shape_of
from opspack.tbe.contents import Contents
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import SPEC_ATTRIBUTE
from opspack.tbe.parts import Part, Sum

_AVERAGED = "_opspack_averaged"
"""Set on the factor of parts that all ranks have, to the number of the exchange that made it.

Scaling a gradient gives it a new factor, and merging keeps one only if all parts share it. So a part that still has
the mark is as its exchange left it, and a backward that accumulates need not send it again.
"""


class Form(IntEnum):
    """How a gradient is held. Each can be turned into those after it."""

    NONE = 0
    PARTS = 1
    REDUCED = 2  # The parts outgrew the tables, and were summed. It still knows which rows were looked up.
    DENSE = 3


class Offer(NamedTuple):
    """What a rank tells the others of its gradient."""

    form: int
    kept: list[int]  # Of the parts that all ranks should have already: their exchange, and their count of lookups.
    shapes: list[list[Shape]]  # Of each other part's tensors.


class Local:
    """A weight's gradient on this rank. Without `keep`, nothing in it counts as averaged."""

    def __init__(self, weight: Tensor, keep: bool) -> None:
        self.weight, grad, spec = weight, weight.grad, getattr(weight, SPEC_ATTRIBUTE)
        self.form, self._total = Form.NONE if grad is None else Form.DENSE, Sum(spec, weight.device)
        if isinstance(grad, RowGradient) and grad._contents.spec == spec and grad._contents.dense is None:
            self._total = total = grad._contents.read()
            self.form = Form.PARTS if total.dense is None else Form.DENSE if total.exposed else Form.REDUCED
        parts = self._total.parts
        factor = parts[0].factor if keep and parts and hasattr(parts[0].factor, _AVERAGED) else None
        self._kept = [part for part in parts if factor is not None and part.factor is factor]
        self._new = [part for part in parts if factor is None or part.factor is not factor]

    @property
    def empty(self) -> bool:
        return self.form <= Form.PARTS and self._total.empty

    @property
    def lookups(self) -> int:
        return _count(self._total.parts)

    def offer(self) -> Offer:
        kept = [getattr(self._kept[0].factor, _AVERAGED), _count(self._kept)] if self._kept else []
        self._new = [part.unscaled() for part in self._new]
        return Offer(self.form, kept, [[shape_of(tensor) for tensor in part.tensors()] for part in self._new])

    def average(self, offers: list[Offer], ranks: Ranks, number: int) -> None:
        """`offers` are all ranks', and agree on what is kept. `number` is that of this exchange."""
        form = max(offer.form for offer in offers)
        if form == Form.PARTS:
            self._gather(offers, ranks, number)
        elif form == Form.REDUCED:
            total = self._total.with_parts(self._total.parts).reduce_() if self.form < form else self._total
            assert total.dense is not None and total.touched is not None
            ranks.reduce_(total.dense.div_(len(ranks)), dist.ReduceOp.SUM)
            ranks.reduce_(total.touched.view(torch.uint8), dist.ReduceOp.MAX)
            self._contents().replace(total)
        elif form == Form.DENSE:
            ranks.reduce_(self._dense().div_(len(ranks)), dist.ReduceOp.SUM)

    def _gather(self, offers: list[Offer], ranks: Ranks, number: int) -> None:
        device, parts = self.weight.device, list(self._kept)
        factor = parts[0].factor if parts else torch.full((), 1 / len(ranks), dtype=torch.float32, device=device)
        vars(factor).setdefault(_AVERAGED, number)
        if any(offer.shapes for offer in offers):
            shapes = [[shape for part in offer.shapes for shape in part] for offer in offers]
            gathered = ranks.gather([tensor for part in self._new for tensor in part.tensors()], shapes, device)
            for offer, tensors in zip(offers, map(iter, gathered), strict=True):
                parts += [Part.of([*(next(tensors) for _ in part), factor]) for part in offer.shapes]  # type: ignore[list-item]
        self._contents().replace(self._total.with_parts(parts))

    def _contents(self) -> Contents:
        """Those of the weight's gradient, which starts as zeros on a rank that looked nothing up."""
        weight = self.weight
        if weight.grad is None:
            zeros = Contents(Sum(self._total.spec, weight.device), half=weight.dtype == torch.float16)
            weight.grad = RowGradient(zeros, weight.grad_dtype or weight.dtype)
        assert isinstance(weight.grad, RowGradient)
        return weight.grad._contents

    def _dense(self) -> Tensor:
        """The memory of the weight's gradient."""
        if self.weight.grad is None:
            self._contents()
        grad = self.weight.grad
        assert grad is not None
        if isinstance(grad, RowGradient):
            return grad._memory("A dense gradient on another rank", lasting=False)
        if grad.is_sparse:
            grad = self.weight.grad = grad.to_dense()
        return grad.detach()


def _count(parts: list[Part]) -> int:
    return sum(part.lookups[0].shape[0] for part in parts)
