"""Bad arguments and bad data get a clear error, and harm nothing."""

import warnings

import pytest
import torch

import opspack
from opspack import Table, TableBatchedEmbedding
from opspack.runtime import cuda
from tests import emulator
from tests.tbe import plain

MODES = pytest.mark.parametrize("mode", [{"kernel": "v1"}, {"kernel": "v2"}, {"pooling": "none"}], ids=str)


def tensors(device, *lists):
    return [torch.tensor(values, dtype=torch.int64, device=device) for values in lists]


@MODES
@pytest.mark.parametrize("bad", [10, -5, 2**32 + 2])
def test_bad_id_raises(backend, mode, bad):
    module = plain.build([(99, 8), (10, 8)], backend, **mode)
    indices, offsets = tensors(backend, [50, 1, 2, bad, 3], [0, 1, 2, 4, 5])
    with pytest.raises(IndexError, match=rf"indices\[3\] = {bad} is no row of table 't1'; use ids from 0 to 9"):
        module(indices, offsets)
        opspack.check()
    assert indices[3] == bad
    plain.check_lookup(module, indices.clamp(0, 9), offsets, pooling=mode.get("pooling", "sum"))


@MODES
@pytest.mark.parametrize("bounds", ["warn", "ignore"])
def test_skipped_ids_add_nothing_and_train_nothing(backend, mode, bounds):
    module = plain.build([(99, 8), (10, 8)], backend, bounds=bounds, **mode)
    indices, offsets = tensors(backend, [-1, 1, 2, 2**32 + 2, 10], [0, 1, 2, 4, 5])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plain.check_lookup(module, indices, offsets, pooling=mode.get("pooling", "sum"))
        opspack.check()
    assert any("is no row of table 't1'" in str(warning.message) for warning in caught) == (bounds == "warn")


def test_padding_with_a_nan_weight_adds_nothing(backend):
    module = plain.build([(10, 8)], backend)
    output = module(*tensors(backend, [3, -1], [0, 2]), torch.tensor([1, torch.nan], device=backend))
    assert torch.equal(output[0], module.table("t0")[3])


@MODES
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 2, 5], r"offsets\[2\] = 2 is less than the offset before it"),
        ([-1, 2, 3, 5], r"offsets\[0\] = -1 is outside"),
        ([0, 2, 3, 8], r"offsets\[3\] = 8 is outside"),
        ([0, 2**32 + 2, 3, 5], rf"offsets\[1\] = {2**32 + 2} is outside"),
    ],
)
def test_bad_offsets(backend, mode, offsets, message):
    module = plain.build([(10, 8)], backend, bounds="ignore", **mode)
    with pytest.raises(ValueError, match=message):
        module(*tensors(backend, [1, 2, 3, 4, 5], offsets))
        opspack.check()


@pytest.mark.parametrize("count", [300, 40_000])
def test_backward_of_scrambled_offsets_stays_in_bounds(backend, count):
    """On a GPU, backward may run before the forward's report is seen."""
    module = plain.build([(10, 8), (3000, 8)], backend, feature_table_map=[0, 1, 0], pooling="mean")
    indices = torch.randint(5, 10, (count,), device=backend)
    for _ in range(4):
        offsets = torch.randint(-count // 20, count + count // 20, (3 * 50 + 1,), device=backend)
        grad = torch.ones(50, 24, device=backend)
        try:
            dense = torch.ops.opspack.tbe_table_grad(grad, indices, offsets, None, None, module._spec, torch.float32)
        except ValueError as error:
            assert "offsets[" in str(error)
        else:
            assert not any(table[:5].any() or table[10:].any() for table in module._layout.split(dense))


@pytest.mark.gpu
def test_gpu_fault_surfaces_at_the_next_call_and_once():
    module = plain.build([(10, 8)], "cuda")
    optimizer = opspack.optim.SGD(module.parameters())
    good, bad = tensors("cuda", [1, 2], [0, 2]), tensors("cuda", [1, 12], [0, 2])
    module(*good).sum().backward()
    before = module.weight.detach().clone()
    module(*bad)
    torch.cuda.synchronize()
    with pytest.raises(IndexError, match="Reported by an earlier call"):
        optimizer.step()
    assert torch.equal(module.weight, before)
    optimizer.step()
    assert not torch.equal(module.weight, before)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": torch.zeros(3)}, TypeError, "indices must be torch.int32 or torch.int64, got torch.float32"),
        ({"indices": torch.zeros(3, 1).long()}, ValueError, r"indices must have shape \[any\], got \[3, 1\]"),
        ({"offsets": torch.zeros(0).long()}, ValueError, "offsets has 0 entries"),
        ({"offsets": torch.tensor([0, 3])}, ValueError, r"offsets has 2 entries, but needs 2 x batch \+ 1"),
        ({"offsets": torch.zeros(3, device="meta").long()}, ValueError, "offsets is on meta but the tables are on cpu"),
        ({"per_sample_weights": torch.ones(2)}, ValueError, r"per_sample_weights must have shape \[3\], got \[2\]"),
        ({"indices": torch.tensor(0).expand(2**31)}, ValueError, "2147483648 indices, over the limit"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"indices": torch.tensor([0, 1, 2]), "offsets": torch.tensor([0, 1, 3]), **change}
    with pytest.raises(error, match=message):
        plain.build([(5, 8), (5, 8)])(**arguments)


A, B = Table("a", 5, 4), Table("b", 5, 8)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Table("a.b", 5, 4), ValueError, "name must be .* got 'a.b'"),
        (lambda: Table("a", 0, 4), ValueError, "rows of table 'a' must be from 1 to 2,147,483,647, got 0"),
        (lambda: Table("a", 1e6, 4), TypeError, "rows of table 'a' must be an int"),
        (lambda: Table("a", 5, 2**21), ValueError, "dim of table 'a' must be from 1 to"),
        (lambda: TableBatchedEmbedding([]), ValueError, "tables is empty"),
        (lambda: TableBatchedEmbedding([(5, 4)]), TypeError, r"tables\[0\] must be an opspack.Table"),
        (lambda: TableBatchedEmbedding([A, A]), ValueError, "two named 'a'"),
        (lambda: TableBatchedEmbedding([A, B], [0, 2]), ValueError, r"feature_table_map\[1\] = 2 is no table"),
        (lambda: TableBatchedEmbedding([A, B], [0]), ValueError, "gives table 'b' no feature"),
        (lambda: TableBatchedEmbedding([A, B], pooling="none"), ValueError, "needs one dim"),
        (lambda: TableBatchedEmbedding([A], pooling="max"), ValueError, "pooling must be one of .* got 'max'"),
        (lambda: TableBatchedEmbedding([A], kernel="v3"), ValueError, "kernel must be one of .* got 'v3'"),
        (lambda: TableBatchedEmbedding([A], bounds=None), ValueError, "bounds must be one of .* got None"),
        (lambda: TableBatchedEmbedding([A], dtype=torch.int8), TypeError, "dtype must be .* got torch.int8"),
        (lambda: TableBatchedEmbedding([A]).table("b"), KeyError, r"no table named 'b'; the tables are \['a'\]"),
    ],
)
def test_bad_construction(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("kernel", "variable", "expected"), [("auto", "1", "v2"), ("auto", "0", "v1"), ("v1", "1", "v1"), ("v2", "0", "v2")]
)
def test_kernel_choice(monkeypatch, kernel, variable, expected):
    launched = []
    emulator.install(monkeypatch)
    monkeypatch.setattr(
        cuda, "load_kernel", lambda device, path, name, fields, **macros: lambda *fields: launched.append(name)
    )
    monkeypatch.setenv("OPSPACK_TBE_V2", variable)
    plain.build([(5, 8)], kernel=kernel)(*plain.draw([5], 2, 2))
    assert set(launched) == {f"tbe_forward_{expected}"}  # Recording a plan runs the launcher again.


def test_bad_kernel_variable(monkeypatch):
    monkeypatch.setenv("OPSPACK_TBE_V2", "yes")
    with pytest.raises(ValueError, match=r"OPSPACK_TBE_V2 must be 1 \(v2\) or 0 \(v1\), got 'yes'"):
        plain.build([(5, 8)])(*plain.draw([5], 2, 2))
