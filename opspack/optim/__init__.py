"""Fused optimizers for embedding tables, which update a model's other parameters by the same formula."""

from opspack.optim.combined import Combined
from opspack.optim.optimizers import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    AdamW,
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
    "AdamW",
    "Combined",
    "PartialRowwiseAdam",
    "PartialRowwiseLAMB",
    "RowwiseAdagrad",
]
