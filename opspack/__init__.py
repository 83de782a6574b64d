"""Fast operators for recommendation models, native to `torch.compile`."""

from opspack import _checkout  # noqa: F401  (first: it makes opspack.meta importable)

# isort: split
from opspack import optim
from opspack.quantized import (
    FloatToFused8BitRowwiseQuantized,
    FloatToFusedNBitRowwiseQuantizedSBHalf,
    Fused8BitRowwiseQuantizedToFloatOrHalf,
    FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf,
    QuantizedTableBatchedEmbedding,
    RowTracker,
    emb_inplace_update,
)
from opspack.runtime.faults import check
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import Table
from opspack.tbe.module import TableBatchedEmbedding
from opspack.transfer import (
    HostDeviceBufferPair,
    masked_index_put,
    masked_index_put_,
    masked_index_select,
    masked_index_select_,
)

__version__ = "0.1.0"

__all__ = [
    "FloatToFused8BitRowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "Fused8BitRowwiseQuantizedToFloatOrHalf",
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
    "HostDeviceBufferPair",
    "QuantizedTableBatchedEmbedding",
    "RowGradient",
    "RowTracker",
    "Table",
    "TableBatchedEmbedding",
    "check",
    "emb_inplace_update",
    "masked_index_put",
    "masked_index_put_",
    "masked_index_select",
    "masked_index_select_",
    "optim",
]
