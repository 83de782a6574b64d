"""The launchers of the quantized kernels, on CUDA and on the CPU, and their reference."""
