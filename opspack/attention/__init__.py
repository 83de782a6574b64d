"""Attention over jagged sequences."""

from opspack.attention.ops import jagged_attention

__all__ = ["jagged_attention"]
