"""What the transfer tests share. The expected results come from a row-by-row loop."""

import contextlib
import gc
import re

import torch
from torch._inductor.utils import run_and_get_code

from opspack.transfer import masked_index_put, masked_index_put_, masked_index_select, masked_index_select_

IN_PLACE = {"put": masked_index_put_, "select": masked_index_select_}
FUNCTIONAL = {"put": masked_index_put, "select": masked_index_select}


def by_loop(op, dst, indices, values, count=None):
    """The result on the CPU, differentiable."""
    rows, values = list(dst.cpu().unbind()), values.cpu()
    for position, index in enumerate(indices.tolist()[: None if count is None else int(count)]):
        if index >= 0 and op == "put":
            rows[index] = values[position]
        elif index >= 0:
            rows[position] = values[index]
    return torch.stack(rows)


def random_bits(shape, dtype, device="cpu", below=256):
    """Any bit pattern of the dtype whose bytes are less than `below`, NaNs included."""
    high = 2 if dtype == torch.bool else below
    data = torch.randint(high, (torch.Size(shape).numel() * dtype.itemsize,), dtype=torch.uint8)
    return data.to(device).view(dtype).view(shape)


def same_bits(a, b):
    def bits(tensor):
        return tensor.detach().cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def arguments(op, device, row=(8,), dtype=torch.float32, table_rows=40, size=24):
    """`dst`, `indices` and `values`. The indices are distinct, and every fifth is negative."""
    indices = torch.randperm(table_rows)[:size]
    indices[::5] = -1 - indices[::5]
    table, listed = (random_bits((rows, *row), dtype, device) for rows in (table_rows, size))
    return (table, indices.to(device), listed) if op == "put" else (listed, indices.to(device), table)


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def run_without_copies(function, *args):
    """Runs `function` compiled, and checks that the generated code calls opspack but neither allocates nor copies."""
    _, (code,) = run_and_get_code(torch.compile(function, fullgraph=True), *args)
    body = re.sub(r"#.*", "", re.search(r"def call\(.*?return \(", code, re.DOTALL)[0])
    assert "torch.ops.opspack_graph." in body
    assert not re.search(r"empty_strided|clone|copy_\(|_fused_", body), body


def stall_stream():
    """Keeps the current CUDA stream busy, so that work queued next has not begun when its call returns."""
    gc.collect()  # Freeing page-locked memory later would wait for the GPU.
    torch.cuda._sleep(400_000_000)
