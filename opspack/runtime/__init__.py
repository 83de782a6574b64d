"""Compiles, caches and launches kernels, and carries their faults back to Python. It knows no operator."""
