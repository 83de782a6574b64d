"""The launchers of the embedding kernels, on CUDA and on the CPU, and their reference."""
