"""Catches a kernel that writes beside its output, or leaves part of it unwritten."""

import contextlib
import math
import os

import pytest
import torch

from tests import plans

MARGIN = 4096  # Bytes.
POISON = 0xFF  # NaN in every floating dtype.


@contextlib.contextmanager
def guarding():
    """Poisons each output and workspace, and checks afterwards that nothing was written on either side of it."""
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):  # Margins and poison would blind compute-sanitizer.
        yield
        return
    buffers = []

    def new_empty(like, *shape, dtype=None, device=None):
        shape, dtype, device = (
            shape if isinstance(shape[0], int) else shape[0],
            dtype or like.dtype,
            device or like.device,
        )
        size = math.prod(shape) * dtype.itemsize
        buffers.append(torch.full((size + 2 * MARGIN,), POISON, dtype=torch.uint8, device=device))
        empty = torch.empty(0, dtype=dtype, device=device)
        return empty.set_(buffers[-1].untyped_storage(), MARGIN // dtype.itemsize, shape)

    with plans.directly(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "new_empty", new_empty)
        yield
    for buffer in buffers:
        assert buffer.is_meta or torch.cat([buffer[:MARGIN], buffer[-MARGIN:]]).eq(POISON).all(), "a stray write"


def assert_written(result):
    """That no float is still poison. The copy also shows compute-sanitizer what is unwritten in any dtype."""
    result = result.detach().cpu()
    if result.is_floating_point():
        words = result.contiguous().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[result.element_size()])
        assert not words.eq(-1).any(), "part of a result is unwritten"
