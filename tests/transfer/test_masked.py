import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import opspack
from opspack.runtime import cuda, nvrtc
from opspack.runtime.sources import Source
from opspack.transfer import masked_index_put, masked_index_put_, masked_index_select_
from tests import emulator
from tests.conftest import CUDA
from tests.transfer.helpers import FUNCTIONAL, IN_PLACE, arguments, by_loop, deterministic, random_bits, same_bits

both_ops = pytest.mark.parametrize("op", ["put", "select"])


def check(op, dst, indices, values, count=None, **options):
    expected = by_loop(op, dst, indices, values, count)
    inputs = [tensor.clone() for tensor in (dst, indices, values)]
    assert same_bits(FUNCTIONAL[op](dst, indices, values, count), expected)
    assert all(map(same_bits, inputs, (dst, indices, values)))
    assert IN_PLACE[op](dst, indices, values, count, **options) is dst
    assert same_bits(dst, expected)


@both_ops
@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int8 float8_e4m3fn float16 bfloat16 uint16 int32 float32 int64 float64 complex64 complex128".split(),  # noqa: SIM905
)
def test_dtypes(backend, op, dtype):
    check(op, *arguments(op, backend, row=(3,), dtype=getattr(torch, dtype)))


@both_ops
@pytest.mark.parametrize("row", [(), (1,), (6,), (128,), (1028,), (4100,), (3, 5), (2, 1, 4)], ids=str)
def test_row_shapes(backend, op, row):
    check(op, *arguments(op, backend, row=row, dtype=torch.float16))


@both_ops
@pytest.mark.parametrize("count_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("count", [0, 7, 24])
def test_count_and_integer_widths(backend, op, count, index_dtype, count_dtype):
    dst, indices, values = arguments(op, backend)
    indices[count:] = 10**6  # Never read.
    check(op, dst, indices.to(index_dtype), values, torch.tensor([count], dtype=count_dtype, device=backend))


@both_ops
def test_spare_rows_are_left_alone(backend, op):
    dst, indices, values = arguments(op, backend)
    check(op, dst, indices[:9], values, torch.tensor(8, device=backend))


VIEWS = {
    "rows": lambda x: x[::2, :4, :6][:40],
    "columns": lambda x: x[:40, :4, ::2],
    "odd address": lambda x: x.view(-1)[1 : 1 + 40 * 24].view(40, 4, 6),
    "inner transpose": lambda x: x[:40, :6, :4].transpose(1, 2),
    "rows innermost": lambda x: x.view(-1)[: 40 * 24].view(4, 6, 40).permute(2, 0, 1),
}


@both_ops
@pytest.mark.parametrize("which", ["dst", "values", "both"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_tensors(backend, op, which, view):
    dst, indices, values = arguments(op, backend, row=(4, 6), size=40)
    base = random_bits((80, 8, 12), torch.float32, backend)
    if which != "dst":
        values = VIEWS[view](base.flip(0))
    if which != "values":
        dst = VIEWS[view](base)
    expected_base = base.clone()
    if which != "values":
        VIEWS[view](expected_base).copy_(by_loop(op, dst, indices, values))
    check(op, dst, indices, values)
    assert same_bits(base, expected_base)


@both_ops
def test_strided_indices_and_expanded_values(backend, op):
    dst, indices, values = arguments(op, backend)
    check(op, dst, indices.repeat_interleave(3)[1::3], values[:1].expand_as(values))
    check(op, dst, indices, values[:, :1].expand_as(values))


@both_ops
def test_values_that_overlap_dst_are_read_first(backend, op):
    data = torch.randn(3001, 4, device=backend)
    dst, values, indices = data[1:], data[:-1], torch.arange(3000, device=backend)
    expected = values.clone()
    IN_PLACE[op](dst, indices, values)
    assert torch.equal(dst, expected)


def test_indices_that_overlap_dst_are_read_first(backend):
    dst = torch.arange(3000, device=backend).flip(0)
    masked_index_put_(dst, dst, torch.arange(3000, device=backend) + 5000)
    assert torch.equal(dst.cpu(), torch.arange(3000).flip(0) + 5000)


@both_ops
def test_empty(backend, op):
    dst, indices, values = arguments(op, backend)
    check(op, dst, indices[:0], values)
    assert FUNCTIONAL[op](dst[:, :0], indices, values[:, :0]).shape == (len(dst), 0)
    skipped = torch.full_like(indices, -1)
    if op == "put":
        assert masked_index_put(dst[:0], skipped, values).shape == (0, 8)
    else:
        check(op, dst, skipped, values[:0])


@both_ops
@pytest.mark.parametrize("options", [{}, {"use_pipeline": True}, {"use_pipeline": True, "preferred_sms": 2}], ids=str)
def test_many_rows_on_several_threads(backend, op, options):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check(op, *arguments(op, backend, row=(36,), table_rows=5000, size=4001), **options)
    finally:
        torch.set_num_threads(threads)


def test_last_duplicate_wins(backend):
    dst, values = torch.zeros(700, 36, device=backend), torch.randn(6000, 36, device=backend)
    indices, count = torch.randint(-3, 700, (6000,), device=backend), torch.tensor([5500], device=backend)
    expected = by_loop("put", dst, indices, values, count)
    assert same_bits(masked_index_put(dst, indices, values, count), expected)
    with deterministic():
        assert same_bits(masked_index_put_(dst, indices, values, count), expected)


def test_last_duplicate_wins_by_default_on_the_cpu():
    indices, values = torch.randint(100, (50_000,)), torch.randn(50_000, 16)
    dst = torch.zeros(100, 16)
    assert same_bits(by_loop("put", dst, indices, values), masked_index_put_(dst, indices, values))


@both_ops
@given(data=st.data())
def test_random_cases(backend, op, data):
    table_rows = data.draw(st.integers(1, 20))
    indices = data.draw(st.lists(st.integers(-2, table_rows - 1), min_size=1, max_size=40))
    count = data.draw(st.none() | st.integers(0, len(indices)))
    dtype = data.draw(st.sampled_from([torch.uint8, torch.float16, torch.float64]))
    width, start, step = (data.draw(st.integers(*span)) for span in [(1, 70), (0, 3), (1, 2)])
    table = random_bits((table_rows, start + width * step), dtype, backend)[:, start::step]
    listed = random_bits((len(indices), width), dtype, backend)
    dst, values = (table, listed) if op == "put" else (listed, table)
    count = None if count is None else torch.tensor([count], device=backend)
    with deterministic():
        check(op, dst, torch.tensor(indices, device=backend), values, count)


def test_rows_past_two_to_the_31(backend):
    table = torch.empty(2**21 + 8, 1024, dtype=torch.uint8, device=backend)  # On the CPU, mostly never touched.
    indices = torch.tensor([2**21 + 7, 3, 2**21], dtype=torch.int32, device=backend)
    values = random_bits((3, 1024), torch.uint8, backend)
    masked_index_put_(table, indices, values)
    assert torch.equal(torch.stack([table[index] for index in indices.tolist()]), values)
    assert torch.equal(masked_index_select_(torch.empty_like(values), indices, table), values)


@both_ops
@pytest.mark.parametrize("bad", [40, 2**32 + 2])
def test_bad_index_is_skipped_and_named(backend, op, bad):
    dst, indices, values = arguments(op, backend)
    indices[3] = -1
    expected = by_loop(op, dst, indices, values)
    indices[3] = bad
    table = "dst" if op == "put" else "values"
    for function in (FUNCTIONAL[op], IN_PLACE[op]):
        with pytest.raises(IndexError, match=rf"masked_index_{op}: indices\[3\] is {bad}, .* last row of {table}"):
            function(dst, indices, values)
            opspack.check()
    assert same_bits(dst, expected)
    assert indices[3] == bad


@both_ops
@pytest.mark.parametrize("count", [25, -1, 2**32 + 2])
def test_bad_count_copies_nothing(backend, op, count):
    dst, indices, values = arguments(op, backend)
    before = dst.clone()
    for function in (FUNCTIONAL[op], IN_PLACE[op]):
        with pytest.raises(IndexError, match=f"count is {count}, but indices has 24 entries"):
            function(dst, indices, values, torch.tensor([count], device=backend))
            opspack.check()
    assert same_bits(dst, before)


@both_ops
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"values": torch.zeros(4, 2)}, ValueError, r"dst has shape \[4, 3\] and values has shape \[4, 2\]"),
        ({"values": torch.zeros(4, 3).half()}, TypeError, "dst is torch.float32 and values is torch.float16"),
        ({"dst": torch.zeros(()), "values": torch.zeros(())}, ValueError, "a dimension of rows"),
        ({"indices": torch.zeros(2)}, TypeError, "indices must be int32 or int64, got torch.float32"),
        ({"indices": torch.zeros(2, 2).long()}, ValueError, r"indices must have one dimension, got shape \[2, 2\]"),
        ({"indices": torch.zeros(5).long()}, ValueError, "has 4 rows and indices has 5 entries"),
        ({"count": torch.ones(1)}, TypeError, "count must be int32 or int64"),
        ({"count": torch.ones(2).int()}, ValueError, r"count must have one element, got shape \[2\]"),
        ({"dst": torch.zeros(3).expand(4, 3)}, ValueError, r"dst has strides \[0, 1\]"),
        ({"use_pipeline": True, "preferred_sms": 0}, ValueError, "preferred_sms is 0"),
        ({"dst": torch.zeros(4, 3, requires_grad=True)}, RuntimeError, "dst has requires_grad=True"),
        ({"values": torch.zeros(4, 3, requires_grad=True)}, RuntimeError, "values has requires_grad=True"),
    ],
)
def test_bad_arguments(op, change, error, message):
    good = {"dst": torch.zeros(4, 3), "indices": torch.tensor([1, 2]), "values": torch.ones(4, 3)}
    with pytest.raises(error, match=message):
        IN_PLACE[op](**good | change)
    assert not good["dst"].any()


def test_parameters_can_be_written_without_grad_mode():
    weight = torch.nn.Parameter(torch.zeros(3, 2))
    loss = weight.square().sum()
    with torch.no_grad():
        masked_index_put_(weight, torch.tensor([2]), torch.ones(1, 2))
    assert weight.tolist() == [[0, 0], [0, 0], [1, 1]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("use_pipeline", "preferred_sms", "blocks"), [(True, -1, 16), (True, 5, 5), (True, 999, 132), (False, 0, 528)]
)
def test_pipeline_caps_the_grid(monkeypatch, use_pipeline, preferred_sms, blocks):
    emulator.install(monkeypatch)
    grids = []
    monkeypatch.setattr(cuda, "multiprocessors", lambda device: 132)
    monkeypatch.setattr(cuda, "load_kernel", lambda *args, **defines: lambda blocks, *rest: grids.append(blocks))
    dst = torch.empty(2**14, 64)
    masked_index_put_(dst, torch.arange(2**14), torch.empty_like(dst), None, use_pipeline, preferred_sms)
    assert grids[0] == blocks  # The launcher runs again, to record its plan.


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(("dtype", "width", "architecture"), [(torch.int64, 16, 90), (torch.int32, 1, 75)])
def test_cuda_kernels_compile(monkeypatch, dtype, width, architecture):
    built = set()

    def compile_only(device, path, name, fields, **defines):
        assert name.encode() in nvrtc.binary(Source.of(path, defines, fields), architecture).read_bytes()
        built.add(name)
        return lambda *words: None

    emulator.install(monkeypatch)
    monkeypatch.setattr(cuda, "load_kernel", compile_only)
    table = torch.zeros(3, width, dtype=torch.uint8)
    masked_index_put(table, torch.arange(3, dtype=dtype), table)
    assert built == {"copy_rows", "claim_rows", "keep_last"}


@both_ops
@pytest.mark.parametrize("backend", ["cpu", "emulated", CUDA], indirect=True)
def test_new_sizes_run_no_launcher(backend, monkeypatch, op):
    for _ in range(3):
        check(op, *arguments(op, backend))
    monkeypatch.delattr("opspack.transfer.rows.kernels")
    for size in 2, 17, 300:
        check(op, *arguments(op, backend, table_rows=2 * size, size=size))
