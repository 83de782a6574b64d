"""Data-parallel tables: every rank has them whole, and the ranks exchange lookups."""

from opspack.distributed.setup import replicate

__all__ = ["replicate"]
