"""The ops' registrations, `torch.compile`, and the CUDA build."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opspack import sparse
from opspack.runtime import nvrtc
from opspack.runtime.sources import Source
from opspack.sparse.gather import gather
from tests import emulator
from tests.sparse.cases import NAMES, arguments, compare, floats, on

CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name().startswith("opspack::sparse_"):
            self.calls[op] = args
        return op(*args, **kwargs or {})


def test_opcheck(device):
    batch = on(device, (torch.tensor([3]), torch.tensor([1, 5]), torch.tensor([0, 2]), 2, torch.tensor([0])))
    with Recorder() as recorder:
        sparse.bounds_check_indices(*batch)
        sparse.segment_sum_csr(1, batch[2], batch[1])
        gather(torch.randn(6, 2, device=device), batch[1][:1], batch[2], 2, False)
        for name, args in on(device, arguments()).items():
            getattr(sparse, name)(*args)
    assert len(recorder.calls) == 12
    for op, args in recorder.calls.items():
        # The last check adds all outputs in the first one's dtype, so it cannot take float weights.
        checks = CHECKS[:3] if op is torch.ops.opspack.sparse_bucketize.default else CHECKS
        torch.library.opcheck(op, on(device, args), test_utils=checks)
        if checks != CHECKS:
            torch.library.opcheck(op, (*args[:2], None, *args[3:]))


@pytest.mark.parametrize("name", NAMES)
def test_one_graph_for_all_sizes(device, name):
    compiled = torch.compile(getattr(sparse, name), fullgraph=True, dynamic=True, backend="aot_eager")
    compare(name, device, *arguments(5, 13)[name], function=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        compare(name, device, *arguments(6, 17)[name], function=compiled)


def test_inductor_without_size_hints(device):
    """The input side of a sharded step, then a regrouping."""

    def step(permute, lengths, ids, weights, sizes, pooled):
        lengths, ids, weights = sparse.permute_2D_sparse_data(permute, lengths, ids, weights)
        buckets = sparse.block_bucketize_sparse_features(lengths, ids, False, True, sizes, 3, weights)
        return *buckets, sparse.invert_permute(buckets[4]), sparse.permute_pooled_embs(pooled, [0, 4, 6], [1, 0])

    inputs = on(device, (*arguments()["permute_2D_sparse_data"][:4], torch.full((6,), 30), torch.randn(3, 6)))
    results = [run(*inputs) for run in (torch.compile(step, fullgraph=True), step)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(t.square().sum() for t in floats(own)), floats(inputs)) for own in results)
    )


def test_compiled_bounds_check_repairs_in_place(device):
    batch = on(device, (torch.tensor([3]), torch.tensor([1, 5]), torch.tensor([0, 7]), 2, torch.tensor([0])))
    torch.compile(sparse.bounds_check_indices, fullgraph=True, backend="aot_eager")(*batch)
    assert (batch[1].tolist(), batch[2].tolist()) == ([1, 0], [0, 2])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in NAMES if name != "jagged_unique_indices"])
def test_no_wait_for_the_device(name):
    def without_waiting(*args):
        getattr(sparse, name)(*args)  # The first call compiles.
        torch.cuda.set_sync_debug_mode("error")
        try:
            return getattr(sparse, name)(*args)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    compare(name, "cuda", *arguments(9, 600)[name], function=without_waiting)


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(("architecture", "integer", "bytes"), [(75, torch.int32, 4), (90, torch.int64, 8)])
def test_cuda_kernels_compile(architecture, integer, bytes):
    for path, defines, names in [
        ("keys.cu", {"LENGTH": integer}, [b"measure_keys"]),
        ("check.cu", {}, [b"check_indices"]),
        ("invert.cu", {"INDEX": integer}, [b"invert"]),
        ("sums.cu", {"VALUE": integer}, [b"sum_segments"]),
        ("expand.cu", {"VALUE": integer}, [b"expand_segments"]),
        ("bounds.cu", {"INDEX": integer, "OFFSET": integer}, [b"find_bad_offsets", b"repair_offsets", b"check_ids"]),
        ("columns.cu", {"PACK": 2 * bytes}, [b"gather_columns"]),
        ("select.cu", {"PACK": 2 * bytes}, [b"select_rows"]),
        ("select_flat.cu", {"INDEX": integer, "PACK": 2 * bytes, "UNROLL": 8}, [b"select_flat"]),
        ("select_flat.cu", {"INDEX": integer, "PACK": bytes // 4, "UNROLL": 16}, [b"select_flat"]),
        (
            "unique.cu",
            {"INDEX": integer, "OFFSET": integer, "KEY": integer},
            [b"measure_runs", b"make_keys", b"spread_keys"],
        ),
        ("bucketize.cu", {"ID_BYTES": bytes, "LENGTH": integer, "WORD": "u32"}, [b"route_ids", b"move_ids"]),
    ]:
        binary = nvrtc.binary(Source.of(f"sparse/{path}", defines), architecture).read_bytes()
        assert all(name in binary for name in names)
