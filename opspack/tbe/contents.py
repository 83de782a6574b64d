"""What the aliases of one `RowGradient` share: a `Sum`, or a `Ledger` once a CUDA graph has touched it."""

import torch
from torch import Tensor

from opspack.runtime import graphs
from opspack.tbe import ownership
from opspack.tbe.parts import Sum
from opspack.tbe.replays import Ledger


class Contents:
    """`half` says that the tables are fp16. `traced` says that the tensors are a compiler's stand-ins."""

    addressed: Tensor | None = None  # An alias that stands for whoever was given the dense tensor's address.

    def __init__(self, total: Sum, half: bool = False, traced: bool = False) -> None:
        self.spec, self.device, self.half, self.traced = total.spec, total.device, half, traced
        self._held: Sum | Ledger = total
        if not traced and (capture := graphs.capture_id(total.device)):
            if total.exposed:
                total.pinned = True
            else:
                self._held = Ledger(Sum(self.spec, self.device), capture)
                self._held.add_(total, capture)

    def _now(self) -> tuple[Sum | Ledger, int]:
        """What it holds, ready for use on the current stream, and that stream's capture."""
        held, capture = self._held, 0 if self.traced else graphs.capture_id(self.device)
        if isinstance(held, Sum):
            if not capture:
                held.use()
            elif held.exposed:
                held.pinned = True
            else:
                held = self._held = Ledger(held)
        return held, capture

    def describe(self) -> str:
        if isinstance(self._held, Ledger):
            return "captured"
        return (
            "dense"
            if self._held.dense is not None
            else f"{sum(p.lookups[0].shape[0] for p in self._held.parts)} lookups"
        )

    @property
    def dense(self) -> Tensor | None:
        """The plain tensor that it has become, if it has."""
        return self._held.dense if isinstance(self._held, Sum) and self._held.exposed else None

    def read(self) -> Sum:
        """The value, for use at once."""
        held, capture = self._now()
        return held if isinstance(held, Sum) else held.read(capture)

    def copy(self) -> Sum:
        held, capture = self._now()
        return held.copy() if isinstance(held, Sum) else held.copy(capture)

    def zero_(self) -> None:
        held, capture = self._now()
        if isinstance(held, Ledger):
            held.zero_(capture)
        elif (dense := self.dense) is not None and (self.traced or held.pinned or not ownership.is_alone(dense)):
            dense.zero_()  # A view or a graph must see this, and what is added later.
        else:
            self._held = Sum(self.spec, self.device)

    def scale_(self, factor: Tensor) -> None:
        held, capture = self._now()
        if isinstance(held, Ledger):
            held.scale_(factor, capture)
        else:
            held.scale_(factor)

    def add_(self, other: Sum) -> None:
        held, capture = self._now()
        if isinstance(held, Ledger):
            held.add_(other, capture)
        else:
            held.add_(other)
            if not self.traced:
                held.bound(other)

    def replace(self, total: Sum) -> None:
        """Outside a capture, and while no program holds its memory."""
        if isinstance(self._held, Ledger):
            self._held.replace(total)
        else:
            self._held = total

    def expose(self, dtype: torch.dtype, use: object, lasting: bool) -> Tensor:
        """Becomes a plain tensor, for `use` to write to. With `lasting`, a view of it must follow later changes too."""
        held, capture = self._now()
        if (dense := self.dense) is not None and dense.dtype == dtype:
            return dense.detach()
        if isinstance(held, Ledger) and (not held.is_private(capture) if capture else lasting):
            raise NotImplementedError(
                f"{use} needs the memory of a dense gradient, which the gradient of a TableBatchedEmbedding does not "
                "have while a CUDA graph writes to it; work on grad.to_dense() instead, or call "
                "zero_grad(set_to_none=True) before the capture and do this inside it"
            )
        value = self.read()
        with torch.inference_mode(False), torch.no_grad():
            total = Sum.exposing(self.spec, dense := value.to_dense(dtype))
        if isinstance(held, Ledger) and not capture:
            held.replace(total)
        else:
            total.pinned, self._held = capture != 0, total
        return dense.detach()
