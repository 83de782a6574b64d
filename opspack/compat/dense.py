"""`DenseTableBatchedEmbeddingBagsCodegen`: tables in one ordinary parameter, for data parallelism."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opspack.compat import options
from opspack.compat.base import EmbeddingModule
from opspack.compat.empty import EmptyTables
from opspack.compat.enums import PoolingMode, SparseType
from opspack.compat.errors import raises_either
from opspack.compat.unsupported import refuse_options
from opspack.compat.vectors import flat
from opspack.tbe import ops, variable_batch
from opspack.tbe.layout import FLOAT_NAMES, Layout, make_spec


@raises_either
class DenseTableBatchedEmbeddingBagsCodegen(EmbeddingModule):
    """FBGEMM's dense module. `weights` holds the tables back to back, and gets a dense gradient."""

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int]],
        feature_table_map: Sequence[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        super().__init__()
        refuse_options(use_mtia=use_mtia)
        pooling = options.pooling(pooling_mode)
        tables = options.tables(embedding_specs)
        self._spec = make_spec(tables, feature_table_map, pooling=pooling, kernel="auto", bounds="warn")
        self._output_dtype = options.float_dtype("output_dtype", output_dtype)
        layout, device = Layout.of(self._spec), options.resolve(None, use_cpu)
        self.embedding_specs, self.feature_table_map = embedding_specs, list(layout.feature_tables)
        self.weights_precision, self.output_dtype = weights_precision, output_dtype.as_int()
        self.pooling_mode, self.use_cpu, self.current_device = pooling_mode, use_cpu, device
        self.total_D, self.max_D = sum(layout.feature_dims), max(layout.feature_dims)
        self._empty = EmptyTables([rows for rows, _ in embedding_specs], self.feature_table_map, "warn")

        self._sizes = [rows * dim for rows, dim in embedding_specs]
        *self.weights_physical_offsets, total = accumulate([0, *self._sizes])
        ends = [*layout.starts[1:], layout.numel]
        self._gaps = [end - start - size for start, end, size in zip(layout.starts, ends, self._sizes, strict=True)]
        dtype = options.float_dtype("weights_precision", weights_precision)
        self.weights = nn.Parameter(torch.randn(total, dtype=dtype, device=device))
        described = options.describe(embedding_specs, self.feature_table_map)
        described["weights_offsets"] = torch.tensor([self.weights_physical_offsets[t] for t in self.feature_table_map])
        for name in "D_offsets", "feature_dims", "hash_size_cumsum", "weights_offsets":
            self.register_buffer(name, described[name].to(device))

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: variable_batch.BatchSizes | None = None,
    ) -> Tensor:
        indices, offsets, sizes = flat(indices), flat(offsets), batch_size_per_feature_per_rank
        weights = options.masked_weights(per_sample_weights, feature_requires_grad, indices, offsets, sizes)
        indices = self._empty.skip(indices, offsets, sizes)
        if sizes is None:
            return self._lookup(indices, offsets, weights)
        return variable_batch.lookup(self._lookup, self._spec, indices, offsets, weights, sizes)

    def _lookup(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None) -> Tensor:
        tables: Tensor = self.weights
        if any(self._gaps):  # The kernels want each table aligned. The copy is no larger than the gradient.
            parts = zip(tables.split(self._sizes), self._gaps, strict=True)
            tables = torch.cat([F.pad(part, (0, gap)) if gap else part for part, gap in parts])
        output_dtype = FLOAT_NAMES[self._output_dtype]
        return ops.lookup(tables, indices, offsets, per_sample_weights, None, self._spec, output_dtype)

    def split_embedding_weights(self) -> list[Tensor]:
        parts = zip(self.weights.detach().split(self._sizes), self.embedding_specs, strict=True)
        return [part.view(rows, dim) for part, (rows, dim) in parts]

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)
