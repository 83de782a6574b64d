"""Fused optimizers for `TableBatchedEmbedding`. They update any other parameter by the same formula."""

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

__all__ = ["LAMB", "LARS", "SGD", "Adagrad", "Adam", "PartialRowwiseAdam", "PartialRowwiseLAMB", "RowwiseAdagrad"]
