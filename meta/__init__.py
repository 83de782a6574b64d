"""Fake kernels: they check an op's arguments and return its empty outputs. The real ops call them too."""
