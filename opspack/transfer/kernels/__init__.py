"""The launchers of the row copy, on CUDA and on the CPU, and their reference."""
