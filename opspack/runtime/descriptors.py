"""Tables that kernels read, such as the descriptors of a layout. They last as long as the process, as plans do."""

import ctypes
import functools
import struct

import torch

from opspack.runtime import driver

KNOWN: dict[int, tuple[torch.device, bytes]] = {}
"""By address, so that a package can take along those that its plans point to."""


@functools.cache
def _on_host(data: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(data, len(data) + 16)  # The margin avoids ctypes' small, unaligned storage.


@functools.cache
def address(device: torch.device, data: bytes) -> int:
    """Of `data`, where kernels on `device` can read it."""
    start = driver.upload(device, data) if device.type == "cuda" else ctypes.addressof(_on_host(data))
    KNOWN[start] = device, data
    return start


RECORDS: list["Record"] = []
"""`tests/runtime/test_fields.py` has the compiler check each against its struct."""


class Record:
    """The struct `name` of `csrc/<path>`. `fields` has its members in order, each with its `struct` format."""

    def __init__(self, path: str, name: str, /, **fields: str) -> None:
        self.path, self.name, self.fields = path, name, fields
        self._packer = struct.Struct("".join(fields.values()))
        RECORDS.append(self)

    def pack(self, **values: int) -> bytes:
        return self._packer.pack(*(values[name] for name in self.fields))
