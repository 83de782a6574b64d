"""`TableBatchedEmbedding`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opspack.meta import tbe as meta
from opspack.runtime import private
from opspack.tbe import symbolic, variable_batch
from opspack.tbe.base import TableModule
from opspack.tbe.conversion import describe_bags
from opspack.tbe.host import row_cache
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import Table, listed, make_spec


class TableBatchedEmbedding(TableModule):
    """Looks up and pools rows of many embedding tables in one kernel.

    Args:
        tables: the tables, which may differ in rows and width.
        feature_table_map: for each feature, the number of its table. By default each table has one feature.
        pooling: `"sum"`, `"mean"` or `"none"`.
        kernel: the CUDA forward kernel, `"v1"` or `"v2"`. `"auto"` follows `OPSPACK_TBE_V2`, or else the shapes.
        bounds: whether a bad id is an error (`"raise"`), a warning (`"warn"`) or neither (`"ignore"`). It always adds
            nothing and trains nothing. An id of -1 is padding.
        dtype: of the tables: fp32, fp16 or bf16. Sums are in fp32.
        output_dtype: of the output. By default that of the tables.
        device: where lookups and updates run.
        location: `"device"`, or `"host"` to keep the tables and their optimizer state in page-locked host memory.
        cache_rows: with `location="host"`, how many recently used rows the device keeps. Results do not depend on it.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        feature_table_map: Iterable[int] | None = None,
        pooling: str = "sum",
        kernel: str = "auto",
        bounds: str = "raise",
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        *,
        location: str = "device",
        cache_rows: int | None = None,
    ) -> None:
        super().__init__()
        tables = listed(tables)
        spec = make_spec(tables, feature_table_map, pooling=pooling, kernel=kernel, bounds=bounds)
        self._build(spec, tables, dtype, output_dtype, device, location, cache_rows)

    @classmethod
    def from_embedding_bags(
        cls, bags: Mapping[str, nn.EmbeddingBag] | Iterable[nn.EmbeddingBag], **options: Any
    ) -> "TableBatchedEmbedding":
        """A module with a feature for each of `bags`, in order, and copies of their weights.

        A mapping or `nn.ModuleDict` names the tables; otherwise they are named "0", "1" and so on. Bags that share a
        weight share a table. `options` are the constructor's; `pooling`, `dtype` and `device` default to the bags'.
        """
        weights, defaults = describe_bags(bags, options.get("pooling"))
        return cls._from_weights(weights, **{**defaults, **options})

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        batch_size_per_feature_per_rank: variable_batch.BatchSizes | None = None,
    ) -> Tensor:
        """Looks up a batch.

        Args:
            indices: `[N]` row numbers, each within its own table, or raw ids for a dynamic one, bag after bag.
            offsets: `[features * batch + 1]`; bag `b` of feature `f` starts at `offsets[f * batch + b]`.
            per_sample_weights: `[N]` factors for the rows, or `None`.
            batch_size_per_feature_per_rank: if the features differ in batch size, how many bags each has for each rank.
                A feature's bags then come rank by rank.

        Returns:
            `[batch, sum of the features' dims]`, or `[N, dim]` with `pooling="none"`. With batch sizes it is flat: by
            rank, then by feature, a `[bags, dim]` block each.
        """
        batch = indices, offsets, per_sample_weights, batch_size_per_feature_per_rank
        return symbolic.call(self, "_look_up_batch", *batch)

    def _look_up_batch(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        sizes: variable_batch.BatchSizes | None,
    ) -> Tensor:
        if sizes is not None:
            return variable_batch.lookup(self._lookup, self._spec, indices, offsets, per_sample_weights, sizes)
        return self._lookup(indices, offsets, per_sample_weights)

    @private.disable_dynamo
    def prefetch(self, indices: Tensor, offsets: Tensor) -> None:
        """Brings the rows of a later batch into the cache, if there is one, on the current stream.

        On a side stream it overlaps with the rest of the model. This module's own kernels wait for it.
        """
        meta.output_shape(self._layout, indices, offsets, None, self.weight.device)
        if rows := row_cache.find(self.weight):
            rows.prefetch(self._layout, self._rows_ahead(self._layout, Lookups.of(indices, offsets, None)))

    def _describe_features(self) -> str:
        return f"features={len(self._layout.feature_tables)}, pooling={self._layout.pooling!r}"
