"""Where a training module keeps its tables: those on the device in one native module, the managed ones in another.

Each of the two has every feature. It gets padding in place of the other's ids, so a batch is shared out with no wait
for the device, and errors name the caller's positions.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opspack.compat.checkpoint import FAMILIES, Family
from opspack.compat.enums import EmbeddingLocation
from opspack.meta.jagged import check_ints, check_offsets
from opspack.optim.base import RowOptimizer
from opspack.runtime.pages import prefer_huge
from opspack.sparse.kernels.batches import feature_of_ids
from opspack.sparse.regroup import regroup
from opspack.sparse.routing import spell
from opspack.tbe import ops
from opspack.tbe.host import placement, row_cache
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import Layout
from opspack.tbe.module import TableBatchedEmbedding
from opspack.tbe.rules import RULES

MANAGED = (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)


def _flag_ids(flags: Tensor, indices: Tensor, offsets: Tensor) -> Tensor:
    """For each id, the flag of its feature."""
    check_ints("indices", indices, flags)
    features = flags.shape[0]
    first_bags = torch.arange(features + 1, device=flags.device) * (
        check_offsets("offsets", offsets, flags) // features
    )
    return flags[feature_of_ids(offsets, first_bags, indices.shape[0]).clamp(0, features - 1)]


class _PartialCache(row_cache.RowCache):
    """Admits no row of the features in `uncached`, so host memory always has their newest values."""

    uncached: Tensor

    def admit(self, layout: Layout, lookups: Lookups, prefetching: bool = False) -> None:
        indices = lookups.indices.masked_fill(_flag_ids(self.uncached, lookups.indices, lookups.offsets), -1)
        super().admit(layout, lookups._replace(indices=indices), prefetching)


class _WeightsGradient(torch.autograd.Function):
    """Gives per-sample weights their gradient from the tables as backward finds them, which is what FBGEMM does.

    A pipeline may have updated them since the lookup. This backward's own update comes after this node.
    """

    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        weights: Tensor,
        tables: Tensor,
        indices: Tensor,
        offsets: Tensor,
        spec: str,
        limit: float | None,
    ) -> Tensor:
        ctx.save_for_backward(indices, offsets)
        ctx.tables, ctx.spec, ctx.limit, ctx.dtype = tables, spec, limit, weights.dtype
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices, offsets = ctx.saved_tensors
        # The optimizer clamps the gradient of the tables itself.
        clamped = grad if ctx.limit is None else grad.clamp(-ctx.limit, ctx.limit)
        of_weights = ops.weights_grad(clamped, ctx.tables, indices, offsets, ctx.spec).to(ctx.dtype)
        return grad, of_weights, None, None, None, None, None


class Part:
    """The tables numbered `tables`, and their optimizer. Of `cache_rows` and the native module's own, one is 0."""

    optimizer: RowOptimizer

    def __init__(self, native: TableBatchedEmbedding, tables: list[int], cache_rows: int = 0) -> None:
        self.native, self.tables, self.cache_rows = native, tables, cache_rows
        self._watch()

    def _watch(self) -> None:
        self._cache = row_cache.find(self.native.weight)
        self._unversioned = self.native.weight.data  # A compiled backward checks the version of all that it reads.

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch()

    @property
    def states(self) -> list[Tensor]:
        """The step count and seed, the states per element, then the state per row."""
        return self.optimizer._states[self.native.weight].buffers

    def move(self, device: torch.device, cached: Sequence[bool]) -> None:
        """What was on the meta device becomes zeros. `cached` tells, for each table of the module, if it is."""
        native = self.native
        if native.weight.is_meta:
            native.to_empty(device=device)
            if not native._on_host:  # Host memory comes zeroed.
                prefer_huge(native.weight.detach()).zero_()
        else:
            native.to(device)
        native.requires_grad_()
        if self.cache_rows and device.type != "meta" and row_cache.find(native.weight) is None:
            layout = native._layout
            rows = _PartialCache(layout, native.weight, self.cache_rows, False)
            rows.uncached = torch.tensor([not cached[self.tables[own]] for own in layout.feature_tables], device=device)
        self._watch()

    def lookup(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, limit: float | None) -> Tensor:
        native = self.native
        if weights is None or not (weights.requires_grad and torch.is_grad_enabled()):
            return native.forward(indices, offsets, weights)
        output = native.forward(indices, offsets, weights.detach())
        return _WeightsGradient.apply(output, weights, self._unversioned, indices, offsets, native._spec, limit)


def make_parts(
    spec: str, managed: Sequence[bool], cached: Sequence[bool], cache_rows: int, **options: Any
) -> list[Part]:
    """On the meta device, so that nothing is drawn from the random generator. The device's part comes first."""
    layout, parts = Layout.of(spec), []
    options |= {"pooling": layout.pooling, "kernel": layout.kernel, "bounds": layout.bounds, "device": "meta"}
    for on_host in sorted(set(managed)):
        own = [number for number in range(len(managed)) if managed[number] == on_host]
        places = {number: place for place, number in enumerate(own)}
        narrowest = places[min(own, key=lambda number: layout.tables[number].dim)]  # It serves the others' features.
        rows = cache_rows if on_host else 0
        partial_rows = 0 if all(cached[number] for number in own) else rows
        native = TableBatchedEmbedding(
            [layout.tables[number] for number in own],
            [places.get(number, narrowest) for number in layout.feature_tables],
            location="host" if on_host else "device",
            cache_rows=rows - partial_rows,
            **options,
        )
        # TorchRec saves and loads optimizer state through views, with no flush: FBGEMM caches only the weights.
        native._caches_states = False
        parts.append(Part(native, own, partial_rows))
    return parts


class Placement:
    """The parts as one set of tables. It is no module: an optimizer or DDP that found the tables would train them."""

    def __init__(
        self, spec: str, shapes: list[tuple[int, int]], locations: list[EmbeddingLocation], parts: list[Part]
    ) -> None:
        self.spec, self.parts, self._shapes, self._locations = spec, parts, shapes, locations
        self._row_states: Tensor | None = None
        self._plan = ""  # A routing, under the name that pickles have.
        homes = {number: (at, place) for at, part in enumerate(parts) for place, number in enumerate(part.tables)}
        self._homes = [homes[number] for number in range(len(shapes))]
        layout, layouts = Layout.of(spec), [part.native._layout for part in parts]
        self._feature_parts = [self._homes[number][0] for number in layout.feature_tables]
        if layout.pooled and len(parts) > 1:
            features = enumerate(zip(self._feature_parts, layout.feature_dims, strict=True))
            pieces = [(at, layouts[at].columns[feature], dim) for feature, (at, dim) in features]
            self._plan = spell([own.width for own in layouts], [pieces])

    @property
    def is_meta(self) -> bool:
        return self.parts[0].native.weight.is_meta

    @property
    def has_host_part(self) -> bool:
        return self.parts[-1].native._on_host

    def move(self, device: torch.device, build_optimizer: Callable[[Tensor], RowOptimizer]) -> None:
        """Moves the tables and the optimizers' state."""
        saved = [] if self.is_meta or device.type == "meta" else [part.optimizer.state_dict() for part in self.parts]
        for part in self.parts:
            part.move(device, [own == EmbeddingLocation.MANAGED_CACHING for own in self._locations])
            part.optimizer = build_optimizer(part.native.weight)
        if len(self.parts) > 1:
            self._managed_features = torch.tensor(self._feature_parts, dtype=torch.bool, device=device)
            self._join_row_states(device)
        for part, state in zip(self.parts, saved, strict=False):
            part.optimizer.load_state_dict(state)

    def _join_row_states(self, device: torch.device) -> None:
        """FBGEMM has one buffer of these, on the device, wherever the rows are."""
        if RULES[self.parts[0].optimizer._rule].row_states:
            sizes = [len(part.states[-1]) for part in self.parts]
            self._row_states = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
            for part, own in zip(self.parts, self._row_states.split(sizes), strict=True):
                part.states[-1] = own.detach()
                weight = part.native.weight
                part.optimizer.state[weight] = part.optimizer._states[weight].live()

    def share_memory(self) -> None:
        for part in reversed(self.parts):  # The managed tables refuse.
            part.native.share_memory()
            for buffer in part.states:
                buffer.share_memory_()

    def lookup(self, indices: Tensor, offsets: Tensor, weights: Tensor | None, limit: float | None) -> Tensor:
        """`limit` clamps the output's gradient on its way to `weights`."""
        if len(self.parts) == 1:
            return self.parts[0].lookup(indices, offsets, weights, limit)
        managed = _flag_ids(self._managed_features, indices, offsets)
        near = self.parts[0].lookup(indices.masked_fill(managed, -1), offsets, weights, limit)
        far = self.parts[1].lookup(torch.where(managed, indices, -1), offsets, weights, limit)
        return regroup([near, far], self._plan, False)[0] if self._plan else torch.where(managed[:, None], far, near)

    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        if len(self.parts) > 1:
            indices = torch.where(_flag_ids(self._managed_features, indices, offsets), indices, -1)
        self.parts[-1].native.prefetch(indices, offsets)

    def flush(self) -> None:
        self.parts[-1].native.flush()

    def empty_cache(self) -> None:
        self.flush()  # It warns if changed rows overwrite what was written through older views.
        placement.release(self.parts[-1].native.weight)

    @property
    def steps(self) -> Tensor:
        """The number of updates, as a live tensor of one element. The other part follows it in `share_steps`."""
        return self.parts[0].states[0][:1]

    def share_steps(self) -> None:
        for part in self.parts[1:]:
            part.states[0][:1].copy_(self.steps)

    def families(self) -> dict[str, Family]:
        """The weights, then the optimizer's states, as live tensors on the module's device."""
        layouts = [part.native._layout for part in self.parts]
        per_element = 1 + len(RULES[self.parts[0].optimizer._rule].element_states)
        by_part = ([part.native.weight.detach(), *part.states[1:]] for part in self.parts)
        families = {}
        for number, flats in enumerate(zip(*by_part, strict=True)):
            if number < per_element:
                shapes: Sequence[tuple[int, ...]] = self._shapes
                starts, managed = [layouts[at].starts[place] for at, place in self._homes], EmbeddingLocation.MANAGED
            else:
                shapes, managed = [shape[:1] for shape in self._shapes], EmbeddingLocation.DEVICE
                firsts = list(accumulate([0, *(layout.total_rows for layout in layouts)]))
                starts = [firsts[at] + layouts[at].first_rows[place] for at, place in self._homes]
                flats = flats if self._row_states is None else (self._row_states,) * len(flats)
            placements = [managed if number and own in MANAGED else own for own in self._locations]
            families[FAMILIES[number]] = Family([flats[at] for at, _ in self._homes], starts, shapes, placements)
        return families
