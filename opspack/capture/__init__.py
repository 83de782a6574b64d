"""Whole steps from CUDA graphs."""

from opspack.capture.step import graphed

__all__ = ["graphed"]
