"""Moves rows between host memory and the GPU."""

from opspack.transfer.masked import masked_index_put, masked_index_put_, masked_index_select, masked_index_select_
from opspack.transfer.pair import HostDeviceBufferPair

__all__ = [
    "HostDeviceBufferPair",
    "masked_index_put",
    "masked_index_put_",
    "masked_index_select",
    "masked_index_select_",
]
