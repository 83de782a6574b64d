"""Packages an exported program for a server that has libtorch and no Python. `csrc/serving` is that server's side."""

from opspack.serving.folder import package

__all__ = ["package"]
