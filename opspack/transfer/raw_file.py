"""Raw buffer files, as FBGEMM and `numpy.tofile` write them: row-major elements in native byte order, no header."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from io import BufferedReader, BufferedWriter
from math import prod

import torch
from torch import Tensor

Path = str | os.PathLike[str]


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat uint8 view of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def write(path: Path, tensor: Tensor) -> None:
    """Writes a contiguous CPU tensor."""
    with replacing(path) as file:
        file.write(as_bytes(tensor).numpy().data)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BufferedWriter]:
    """Whatever happens, `path` holds either its old contents or all that the block writes."""
    target = os.path.realpath(path)  # Write through a link, as open() would.
    if os.path.exists(target) and not os.path.isfile(target):
        raise ValueError(f"path {os.fspath(path)!r} is not a regular file, so it cannot be replaced; name a file")
    folder, name = os.path.split(target)
    draft = os.path.join(folder, f".{name[:48]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # No old file, or no modes on this file system.
                os.chmod(draft, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, f"{error.strerror}, so nothing was saved", os.fspath(path)) from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    with contextlib.suppress(OSError):  # Makes the rename durable, on systems that can sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def open_checked(path: Path, shape: Sequence[int], dtype: torch.dtype) -> Iterator[BufferedReader]:
    """Opens a file that has the size of such a tensor."""
    with open(path, "rb") as file:
        found, wanted = os.fstat(file.fileno()).st_size, prod(shape) * dtype.itemsize
        if found != wanted:
            raise ValueError(
                f"path {os.fspath(path)!r} has {found} bytes, but shape {list(shape)} of {dtype} takes {wanted}; "
                "use the shape and dtype that it was saved with"
            )
        yield file


def read_into(file: BufferedReader, tensor: Tensor) -> None:
    """Fills a contiguous CPU tensor."""
    torch.autograd.graph.increment_version(tensor)
    if (found := file.readinto(as_bytes(tensor).numpy().data)) != tensor.nbytes:
        raise OSError(f"{file.name!r} ended after {found} of {tensor.nbytes} bytes; load it when nothing is writing it")
