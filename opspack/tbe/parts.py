"""The contents of a `RowGradient`: one part for each lookup that backward has passed through."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from opspack.tbe import ops
from opspack.tbe.layout import Layout


class Part(NamedTuple):
    """The `gradient` argument of the ops, with a guard on the one tensor in it that is not ours."""

    output_grad: Tensor
    lookups: tuple[Tensor, ...]
    factor: Tensor | None
    version: int

    @classmethod
    def of(cls, tensors: list[Tensor]) -> "Part":
        return cls(tensors[0], tuple(tensors[1:4]), tensors[4] if len(tensors) > 4 else None, tensors[0]._version)

    def held(self) -> list[Tensor]:
        return [self.output_grad, *self.lookups, *([] if self.factor is None else [self.factor])]

    def tensors(self) -> list[Tensor]:
        if self.output_grad._version != self.version:
            raise RuntimeError(
                "the gradient of a TableBatchedEmbedding's output was changed in place after backward(), but the "
                "optimizer has yet to read it; pass a copy to backward(), or call step() before reusing the tensor"
            )
        return self.held()

    def times(self, factor: Tensor) -> "Part":
        """Scaling waits for the update kernel, because the output's gradient may be shared with other nodes."""
        return self._replace(factor=factor if self.factor is None else self.factor * factor)

    def clamped(self, limit: float) -> "Part":
        grad = self.tensors()[0]
        grad = grad if self.factor is None else grad.float() * self.factor
        return Part.of([grad.clamp(-limit, limit), *self.lookups])

    def folded(self) -> list[Tensor]:
        """The sorted lookups, with the factor in their scales."""
        entries, scales, segments = self.lookups
        if self.factor is not None:
            scales = scales * self.factor if scales.numel() else self.factor.repeat(entries.shape[0])
        return [entries, scales, segments]


@dataclass
class Contents:
    """Shared by the aliases of one gradient. It holds parts, or a dense tensor once something has written to it."""

    spec: str
    parts: list[Part] = field(default_factory=list)
    dense: Tensor | None = None

    def merged(self) -> list[Tensor] | None:
        """All parts as one `gradient` argument, or `None` if there are none."""
        if len(self.parts) > 1:
            layout = Layout.of(self.spec)
            output_grad = torch.cat([part.tensors()[0] for part in self.parts])
            # A factor that all parts share, such as a loss scale, stays one number.
            factor = self.parts[0].factor if all(part.factor is self.parts[0].factor for part in self.parts) else None
            parts = self.parts if factor is None else [part._replace(factor=None) for part in self.parts]
            lookups = _merge(parts, len(layout.feature_tables) if layout.pooled else 1)
            self.parts = [Part.of([output_grad, *lookups])._replace(factor=factor)]
        return self.parts[0].tensors() if self.parts else None


def _merge(parts: list[Part], sources_per_row: int) -> list[Tensor]:
    if len(parts) == 1:
        return parts[0].folded()
    first, second = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    shift = sources_per_row * sum(part.output_grad.shape[0] for part in first)
    return list(ops.merge(_merge(first, sources_per_row), _merge(second, sources_per_row), shift))
