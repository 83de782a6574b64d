"""Fused optimizers for `TableBatchedEmbedding`. They update any other parameter by the same formula."""

from opspack.optim.optimizers import SGD, Adagrad, Adam, PartialRowwiseAdam, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "PartialRowwiseAdam", "RowwiseAdagrad"]
