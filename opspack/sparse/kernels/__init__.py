"""The kernels under the keyed-jagged ops. Each module has one's CUDA and CPU launchers and its PyTorch reference.

They fill outputs that `opspack.meta.sparse` has allocated, from inputs that it has checked.
"""
