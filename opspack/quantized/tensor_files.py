"""safetensors files that end in a checksum. `csrc/serving/tensor_file.h` reads them too.

The metadata has a `kind`, a `version`, and `contents` in JSON. The last tensor, `checksum`, is the CRC-32 of all bytes
before it.
"""

import json
import os
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opspack.transfer import raw_file

DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_CHUNK_BYTES = 64 << 20  # Of a GPU's tensor, in host memory at a time.


def chunks(tensor: Tensor) -> Iterator[memoryview]:
    """Its bytes, in row-major order."""
    flat = raw_file.as_bytes(tensor.contiguous())
    for start in range(0, len(flat), _CHUNK_BYTES):
        yield flat[start : start + _CHUNK_BYTES].cpu().numpy().data


def save(path: raw_file.Path, kind: str, version: int, contents: Any, tensors: Mapping[str, Tensor]) -> None:
    """Whatever happens, `path` holds either its old contents or all of the new."""
    names = sorted(tensors, key=lambda name: -tensors[name].element_size())  # So that each is aligned.
    metadata = {"kind": kind, "version": str(version), "contents": json.dumps(contents, ensure_ascii=False)}
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        if (tensor := tensors[name]).dtype not in DTYPE_NAMES:
            raise TypeError(f"{name} is {tensor.dtype}, which a {kind} cannot hold; convert it with .to()")
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    header["checksum"] = {"dtype": "U8", "shape": [_CHECKSUM.size], "data_offsets": [end, end + _CHECKSUM.size]}
    text = json.dumps(header, ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    with raw_file.replacing(path) as file:
        file.write(head := _LENGTH.pack(len(text)) + text)
        checksum = zlib.crc32(head)
        for chunk in (chunk for name in names for chunk in chunks(tensors[name])):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
        file.write(_CHECKSUM.pack(checksum))


def load(path: raw_file.Path, kind: str, version: int) -> tuple[Any, dict[str, Tensor]]:
    """The contents, and the tensors, on the CPU."""
    with open(path, "rb") as file:
        data = bytearray(os.fstat(file.fileno()).st_size)
        file.readinto(data)
    subject, body = repr(os.fspath(path)), memoryview(data)[: -_CHECKSUM.size]
    if len(body) < _LENGTH.size or _CHECKSUM.pack(zlib.crc32(body)) != data[len(body) :]:
        raise ValueError(f"{subject} is cut short, damaged or no {kind}: its checksum is wrong; copy it again")
    start = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    header = json.loads(data[_LENGTH.size : start])
    metadata, _ = header.pop("__metadata__"), header.pop("checksum")
    if metadata["kind"] != kind:
        raise ValueError(f"{subject} is a {metadata['kind']}; name a {kind}")
    if int(metadata["version"]) > version:
        raise ValueError(
            f"{subject} has format version {metadata['version']}, but this opspack reads up to {version}; "
            "upgrade opspack"
        )
    whole = torch.frombuffer(data, dtype=torch.uint8)[start:]
    tensors = {
        name: whole[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).view(entry["shape"])
        for name, entry in header.items()
    }
    return json.loads(metadata["contents"]), tensors
