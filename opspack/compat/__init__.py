"""Runs programs that were written for FBGEMM, TorchRec among them, on opspack. See docs/fbgemm.md."""

from opspack.compat.installation import install

__all__ = ["install"]
