"""Fused optimizers for `TableBatchedEmbedding`. They update any other parameter by the same formula."""

from opspack.optim.combined import Combined
from opspack.optim.optimizers import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    PartialRowwiseAdam,
    PartialRowwiseLAMB,
    RowwiseAdagrad,
)

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adagrad",
    "Adam",
    "Combined",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
]
