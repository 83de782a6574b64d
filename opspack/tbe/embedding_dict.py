"""`EmbeddingDict`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from opspack.runtime import private
from opspack.tbe import features as by_name
from opspack.tbe import symbolic
from opspack.tbe.base import TableModule
from opspack.tbe.conversion import describe_modules
from opspack.tbe.features import Feature
from opspack.tbe.host import row_cache
from opspack.tbe.layout import Table, listed, make_dict_spec, parse_uses


class EmbeddingDict(TableModule):
    """Looks up features by name, pooled or not, in tables that they may share.

    Args:
        tables: the tables, which may differ in rows and width.
        features: for each name, a `Feature`, or the name of a table whose rows it sums.

    The other arguments are those of `TableBatchedEmbedding`.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        features: Mapping[str, Feature | str],
        *,
        kernel: str = "auto",
        bounds: str = "raise",
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        location: str = "device",
        cache_rows: int | None = None,
    ) -> None:
        super().__init__()
        tables = listed(tables)
        spec = make_dict_spec(tables, kernel=kernel, bounds=bounds)
        self._features, self._spelled = by_name.checked(tables, features)
        self._build(spec, tables, dtype, output_dtype, device, location, cache_rows)

    @classmethod
    def from_modules(
        cls, modules: Mapping[str, nn.Embedding | nn.EmbeddingBag] | nn.ModuleDict, **options: Any
    ) -> "EmbeddingDict":
        """A module with a feature and a table for each of `modules`, under its name, and copies of their weights.

        An `nn.Embedding` is not pooled. Modules that share a weight share the first one's table, and a frozen weight
        stays frozen. `options` are the constructor's; `dtype` and `device` default to the modules'.
        """
        weights, features, defaults = describe_modules(modules, options)
        return cls._from_weights(weights, features=features, **defaults, **options)

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """Looks up some or all of the features.

        Args:
            batch: for each feature, `[B]` ids, `[B, L]` padded ids, a `Jagged` or a nested tensor. Or TorchRec's
                `KeyedJaggedTensor`, of which keys that are no feature are left alone.

        Returns:
            For each of them, in the module's order: `[B, dim]` if it is pooled, and else the ids' shape and `dim`.
        """
        return symbolic.call(self, "_look_up_batch", batch)

    def _look_up_batch(self, batch: Any) -> dict[str, Tensor]:
        return by_name.look_up(self._lookup, self._spec, self._spelled, batch, self.weight.device)

    @private.disable_dynamo
    @torch.no_grad()
    def prefetch(self, batch: Any) -> None:
        """Brings the rows of a later batch into the cache, if there is one, as `TableBatchedEmbedding.prefetch`."""
        if rows := row_cache.find(self.weight):
            for layout, lookups in by_name.packed_ids(self._spec, self._spelled, batch, self.weight.device):
                rows.prefetch(layout, self._rows_ahead(layout, lookups))

    @property
    def features(self) -> dict[str, Feature]:
        """The features by name, in a new dict."""
        return dict(self._features)

    def _padding_rows(self) -> list[tuple[int, int]]:
        return [(use.table, use.padding) for use in parse_uses(self._spelled) if use.padding >= 0]

    def _describe_features(self) -> str:
        return f"features={len(self._features)}"
