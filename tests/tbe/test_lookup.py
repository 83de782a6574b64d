"""Values and gradients of the lookup, on every backend."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opspack import RowGradient
from tests.tbe import plain

KERNELS = pytest.mark.parametrize("kernel", ["v1", "v2"])
# Tables of each vector width and of more than one slice, so that one build of a kernel serves many tests.
MIXED = [(7, 1), (300, 6), (50, 4), (2000, 128), (9, 260), (1, 24)]
MIXED_ROWS = [rows for rows, _ in MIXED]


@KERNELS
@pytest.mark.parametrize(("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("mean", True)])
def test_pooling(backend, kernel, pooling, weighted):
    features = [3, 0, 1, 2, 3, 4, 5, 1]
    module = plain.build(MIXED, backend, feature_table_map=features, pooling=pooling, kernel=kernel)
    indices, offsets = plain.draw([MIXED_ROWS[table] for table in features], 37, 9, backend)
    weights = torch.randn(len(indices), device=backend) if weighted else None
    plain.check_lookup(module, indices, offsets, weights, features, pooling)
    assert isinstance(module.weight.grad, RowGradient)


@pytest.mark.parametrize("dim", [1, 6, 64, 1028])
def test_no_pooling(backend, dim):
    features = [1, 0, 1]
    module = plain.build([(5, dim), (400, dim)], backend, feature_table_map=features, pooling="none")
    plain.check_lookup(module, *plain.draw([400, 5, 400], 11, 12, backend), None, features, "none")


@KERNELS
def test_widths(backend, kernel):
    dims = [1, 6, 3, 17, 100, 255, 257, 1028, 4100, 16384]
    module = plain.build([(6, dim) for dim in dims], backend, kernel=kernel)
    indices, offsets = plain.draw([6] * len(dims), 3, 4, backend)
    plain.check_lookup(module, indices, offsets, torch.randn(len(indices), device=backend))


@KERNELS
@pytest.mark.parametrize(
    ("dtype", "output_dtype", "dims"),
    [
        (torch.float16, None, [4, 8, 16, 128, 512]),
        (torch.bfloat16, None, [8, 64, 3, 5, 12, 264, 4]),
        (torch.float16, torch.float32, [64, 32]),
        (torch.float32, torch.bfloat16, [64, 2, 2]),
    ],
)
def test_dtypes(backend, kernel, dtype, output_dtype, dims):
    module = plain.build([(40, dim) for dim in dims], backend, dtype=dtype, output_dtype=output_dtype, kernel=kernel)
    indices, offsets = plain.draw([40] * len(dims), 19, 7, backend)
    assert module(indices, offsets).dtype == (output_dtype or dtype)
    plain.check_lookup(module, indices, offsets)


def test_no_pooling_converts_dtype(backend):
    module = plain.build([(30, 16)], backend, pooling="none", dtype=torch.float16, output_dtype=torch.bfloat16)
    plain.check_lookup(module, *plain.draw([30], 5, 30, backend), pooling="none")


@KERNELS
def test_sums_are_in_fp32(backend, kernel):
    module = plain.build([(1, 64), (1, 32)], backend, dtype=torch.float16, output_dtype=torch.float32, kernel=kernel)
    module.weight.detach().fill_(1)
    assert (module(*plain.draw([1, 1], 1, 0, backend, lengths=[[2051], [2051]])) == 2051).all()


@KERNELS
def test_one_long_bag_among_empty_ones(backend, kernel):
    lengths = torch.zeros(len(MIXED), 45, dtype=torch.int64)
    lengths[:, 17], lengths[:, 44], lengths[2] = 700, 1, 0
    module = plain.build(MIXED, backend, kernel=kernel)
    plain.check_lookup(module, *plain.draw(MIXED_ROWS, 45, 0, backend, lengths))


@KERNELS
@pytest.mark.parametrize(("batch", "longest"), [(0, 0), (5, 0)], ids=["no samples", "no ids"])
def test_empty(backend, kernel, batch, longest):
    module = plain.build(MIXED, backend, kernel=kernel)
    weights = torch.zeros(0, device=backend, requires_grad=True)
    output = module(*plain.draw(MIXED_ROWS, batch, longest, backend), weights)
    assert output.shape == (batch, sum(dim for _, dim in MIXED)) and not output.any()
    output.sum().backward()
    assert not module.weight.grad.to_dense().any() and weights.grad.shape == (0,)


@pytest.mark.parametrize("batch", [0, 3])
def test_empty_without_pooling(backend, batch):
    module = plain.build([(5, 6)], backend, pooling="none")
    output = module(*plain.draw([5], batch, 0, backend))
    output.sum().backward()
    assert output.shape == (0, 6) and not module.weight.grad.to_dense().any()


@KERNELS
def test_ids_outside_all_bags_are_unused(backend, kernel):
    module = plain.build(MIXED, backend, kernel=kernel)
    indices, offsets = plain.draw(MIXED_ROWS, 6, 5, backend)
    indices = torch.nn.functional.pad(indices, (3, 5), value=10**9)
    plain.check_lookup(module, indices, offsets + 3, torch.randn(len(indices), device=backend))


def test_ids_outside_all_bags_give_zeros_without_pooling(backend):
    module = plain.build([(5, 6)], backend, pooling="none")
    output = module(torch.tensor([99, 1, 2, 99], device=backend), torch.tensor([1, 2, 3], device=backend))
    assert torch.equal(output, torch.nn.functional.pad(module.table("t0")[1:3], (0, 0, 1, 1)))


@pytest.mark.parametrize("types", [(torch.int32, torch.int32), (torch.int32, torch.int64), (torch.int64, torch.int32)])
def test_integer_widths(backend, types):
    indices, offsets = plain.draw([50, 9], 8, 5, backend)
    plain.check_lookup(plain.build([(50, 8), (9, 4)], backend), indices.to(types[0]), offsets.to(types[1]))


def strided(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


@pytest.mark.parametrize("disguise", [strided, shifted])
@pytest.mark.parametrize("argument", ["indices", "offsets", "weights", "grad"])
def test_strided_arguments(backend, disguise, argument):
    module = plain.build([(50, 8), (9, 4)], backend)
    indices, offsets = plain.draw([50, 9], 8, 5, backend)
    given = {"indices": indices, "offsets": offsets, "weights": torch.randn(len(indices), device=backend)}
    given["grad"] = torch.randn(8, 12, device=backend)

    def results(indices, offsets, weights, grad):
        weights = weights.detach().requires_grad_()
        output = module(indices, offsets, weights)
        of_tables, of_weights = torch.autograd.grad(output, [module.weight, weights], grad)
        return output, of_tables.to_dense(), of_weights

    expected = results(**given)
    assert all(map(torch.equal, results(**{**given, argument: disguise(given[argument])}), expected))


def test_weight_at_an_odd_address(backend):
    module = plain.build([(50, 8), (9, 4)], backend)
    module.weight.data = shifted(module.weight.data)
    plain.check_lookup(module, *plain.draw([50, 9], 8, 5, backend))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_per_sample_weights_of_other_dtypes(device, dtype):
    indices, offsets = plain.draw([50, 9], 8, 5, device)
    weights = torch.randn(len(indices), device=device).half().to(dtype)
    plain.check_lookup(plain.build([(50, 8), (9, 4)], device), indices, offsets, weights)


def test_autocast_keeps_the_output_dtype(device):
    module = plain.build([(50, 8), (9, 4)], device)
    with torch.autocast(device, torch.bfloat16):
        plain.check_lookup(module, *plain.draw([50, 9], 8, 5, device))


@pytest.mark.parametrize("rows", [[3, 70_000, 1], [2**21 + 5, 1000, 1025]], ids=["two passes", "three passes"])
@pytest.mark.parametrize("longest", [12, 48], ids=["block per table", "tiles"])
def test_many_lookups(backend, rows, longest):
    """Sorts of several tiles and passes, with padding to drop, and runs of one row that span many chunks."""
    features = [0, 1, 0, 2]
    module = plain.build([(count, 4) for count in rows], backend, feature_table_map=features, pooling="mean")
    indices, offsets = plain.draw([rows[table] for table in features], 400, longest, backend)
    indices[torch.rand(len(indices), device=backend) < 0.1] = -1
    plain.check_lookup(module, indices, offsets, None, features, "mean")


def test_one_table_of_many_tiles(backend):
    module = plain.build([(5000, 4)], backend)
    indices, offsets = plain.draw([5000], 1500, 60, backend)
    indices[::3] = 77
    plain.check_lookup(module, indices, offsets)


@pytest.mark.parametrize("batch", [40, 1500])
def test_bags_of_equal_length_and_bags_that_only_add_up_so(backend, batch):
    """The sort guesses that a feature's bags are equal if its batch divides its lookups."""
    lengths = torch.tensor([[1], [3], [3], [3]]).repeat(1, batch)
    lengths[2, :2], lengths[3, -2:] = torch.tensor([0, 6]), torch.tensor([4, 2])
    module = plain.build([(50, 8)] * 4, backend, pooling="mean")
    plain.check_lookup(module, *plain.draw([50] * 4, batch, 0, backend, lengths), pooling="mean")


def test_so_many_tables_that_a_launch_of_its_own_cuts_the_work(backend):
    shapes = [(3 + table % 5, (8, 24, 8, 264)[table % 4]) for table in range(1030)]
    module = plain.build(shapes, backend, kernel="v2")
    plain.check_lookup(module, *plain.draw([rows for rows, _ in shapes], 2, 3, backend))


def test_many_tables(backend):
    shapes = [(3 + table % 5, 4) for table in range(300)]
    plain.check_lookup(plain.build(shapes, backend, kernel="v2"), *plain.draw([r for r, _ in shapes], 2, 3, backend))


@KERNELS
@pytest.mark.parametrize("batch", [6144, 8000, 18_432, 40_000, 1_000_000])
def test_large_batches(device, kernel, batch):
    module = plain.build([(1000, 16)], device, dtype=torch.float16, kernel=kernel)
    plain.check_lookup(module, *plain.draw([1000], batch, 2, device))


@KERNELS
@given(data=st.data())
def test_random_modules(backend, kernel, data):
    torch.manual_seed(data.draw(st.integers(0, 2**16)))
    # Every module has a wide table and an odd one, so that all share one build of each kernel.
    shapes = data.draw(st.lists(st.tuples(st.integers(1, 3000), st.integers(1, 300)), max_size=3))
    shapes = [(data.draw(st.integers(1, 50)), 260), *shapes, (4, 1)]
    shared = data.draw(st.lists(st.integers(0, len(shapes) - 1), max_size=2))
    features = [0, *data.draw(st.permutations([*range(1, len(shapes)), *shared]))]
    module = plain.build(shapes, backend, feature_table_map=features, kernel=kernel, bounds="ignore")
    rows = [shapes[table][0] + 1 for table in features]
    indices, offsets = plain.draw(rows, data.draw(st.integers(1, 40)), data.draw(st.integers(0, 12)), backend)
    plain.check_lookup(module, indices - data.draw(st.integers(0, 2)), offsets, None, features)
