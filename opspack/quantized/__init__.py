"""Quantized embeddings for inference: shrink a trained module, serve it, and refresh its rows while it serves."""

from opspack.quantized.codec import (
    FloatToFused8BitRowwiseQuantized,
    FloatToFusedNBitRowwiseQuantizedSBHalf,
    Fused8BitRowwiseQuantizedToFloatOrHalf,
    FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf,
)
from opspack.quantized.conversion import quantize
from opspack.quantized.delta import Delta
from opspack.quantized.module import QuantizedTableBatchedEmbedding
from opspack.quantized.tracker import RowTracker
from opspack.quantized.update import emb_inplace_update

__all__ = [
    "Delta",
    "FloatToFused8BitRowwiseQuantized",
    "FloatToFusedNBitRowwiseQuantizedSBHalf",
    "Fused8BitRowwiseQuantizedToFloatOrHalf",
    "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf",
    "QuantizedTableBatchedEmbedding",
    "RowTracker",
    "emb_inplace_update",
    "quantize",
]
