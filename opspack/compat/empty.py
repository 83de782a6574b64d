"""Keeps ids out of tables that have no rows, such as a small table's last row-wise shards.

The kernels need a row in every table, so such a table has a hidden one, which an id of 0 would read and train.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from opspack.compat.options import features_of
from opspack.meta.jagged import check_ints, check_offsets
from opspack.runtime import faults
from opspack.runtime.operators import operator
from opspack.sparse.kernels.indices import report_others
from opspack.sparse.select import upload
from opspack.tbe.variable_batch import BatchSizes


def _describe(warning: bool, code: int, at: int, value: int) -> Exception:
    message = f"indices[{at}] = {value} is for a table or shard that has no rows; use ids within the whole table"
    return RuntimeWarning(f"{message}. Bad ids were skipped.") if warning else IndexError(f"{message}.")


_CODES = {bounds: faults.register(1, functools.partial(_describe, bounds == "warn")) for bounds in ("raise", "warn")}


@operator("opspack_compat::skip_ids", lambda indices, bad, bounds: indices.new_empty(indices.shape), pure=False)
def _skip(indices: Tensor, bad: Tensor, bounds: str) -> Tensor:
    if bounds in _CODES:
        report_others(torch.where(bad, indices, -1), -1, _CODES[bounds], bounds == "warn")
    return indices.masked_fill(bad, -1)


class EmptyTables:
    def __init__(self, rows: Sequence[int], features: Sequence[int], bounds: str) -> None:
        # With an entry on either side, for the ids before the first bag and after the last.
        self._is_empty = [0, *(int(rows[table] == 0) for table in features), 0]
        self._any, self._bounds = any(self._is_empty), bounds

    def skip(self, indices: Tensor, offsets: Tensor, batch_sizes: BatchSizes | None = None) -> Tensor:
        """`indices`, with padding in place of the ids of empty tables, which are reported as bad ids are."""
        features = len(self._is_empty) - 2
        if not self._any or (batch_sizes is not None and len(batch_sizes) != features):  # The lookup refuses those.
            return indices
        check_ints("indices", indices, indices)
        check_offsets("offsets", offsets, indices)
        bad = upload(self._is_empty, indices.device)[features_of(indices, offsets, features, batch_sizes, False) + 1]
        return _skip(indices, bad != 0, self._bounds)
