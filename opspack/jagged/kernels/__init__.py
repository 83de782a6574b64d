"""The general kernels under the jagged ops. Each module has one's CUDA and CPU launchers and its PyTorch reference.

They fill outputs that `opspack.meta.jagged` has allocated, from contiguous inputs that it has checked.
"""
