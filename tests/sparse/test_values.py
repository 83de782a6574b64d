"""Each op equals its plain computation, forward and backward, on each backend."""

import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten, tree_unflatten

import opspack
from opspack import sparse
from opspack.runtime import dispatch, faults
from tests.sparse.cases import NAMES, arguments, compare, jagged_ids, offsets_of, on

BUCKETIZE = "block_bucketize_sparse_features"


@pytest.mark.parametrize("name", NAMES)
def test_op(backend, name):
    compare(name, backend, *arguments()[name])


@pytest.mark.parametrize("name", NAMES)
def test_each_argument_strided_and_in_the_other_width(backend, name):
    leaves, structure = tree_flatten(arguments()[name])
    for at, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor):
            leaf = leaf.to({torch.int32: torch.int64, torch.int64: torch.int32}.get(leaf.dtype, leaf.dtype))

            def strided(*args, at=at):
                own = tree_flatten(args)[0]
                own[at] = torch.stack([own[at]] * 2, -1)[..., 1]
                return getattr(sparse, name)(*tree_unflatten(own, structure))

            compare(
                name, backend, *tree_unflatten([*leaves[:at], leaf, *leaves[at + 1 :]], structure), function=strided
            )


@given(st.integers(1, 5), st.sampled_from([0, 1, 3, 130, 4100]), st.integers(0, 6), st.integers(0, 2), st.booleans())
def test_permute_keys(backend, keys, batch, picks, longest, hinted):
    lengths, ids, weights = jagged_ids(keys, batch, longest)
    permute = torch.randint(keys, (picks,))
    total = int(lengths[permute].sum()) if hinted else None
    compare("permute_2D_sparse_data", backend, permute, lengths, ids, weights, total)


@given(st.sampled_from([1, 5, 5000]), st.sampled_from([0, 3, 4200]), st.integers(0, 3))
def test_permute_segments(backend, segments, picks, longest):
    lengths, ids, _ = jagged_ids(1, segments, longest)
    compare("permute_1D_sparse_data", backend, torch.randint(segments, (picks,)), lengths[0], ids)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.bool])
def test_weights_of_any_dtype_and_width(backend, dtype):
    lengths, ids, _ = jagged_ids(3, 4)
    weights = torch.randn(len(ids), 3).round().to(dtype)
    compare("permute_2D_sparse_data", backend, torch.tensor([2, 0, 2]), lengths, ids, weights)
    compare(BUCKETIZE, backend, lengths.flatten(), ids, False, False, torch.tensor([50] * 3), 2, weights)


def test_an_empty_batch(backend):
    none, ends, permute = on(backend, (torch.tensor([]).long(), torch.tensor([0]), torch.tensor([1, 0])))
    results = [
        *sparse.permute_2D_sparse_data_input1D(permute, none, none, 0)[:2],
        *sparse.keyed_jagged_index_select_dim1(none, none, ends, none, 0),
        *sparse.block_bucketize_sparse_features(none, none, True, True, permute, 2, none),
        sparse.invert_permute(none),
        sparse.expand_into_jagged_permute(none, ends, ends, 0),
        sparse.segment_sum_csr(1, ends, none),
    ]
    assert [result.tolist() for result in results] == [[]] * 12
    edges = torch.tensor([0, 1])
    compare("jagged_unique_indices", backend, edges, edges, ends, none)
    compare("permute_pooled_embs", backend, torch.zeros(0, 6), [0, 2, 6], [1, 0])
    compare("group_index_select_dim0", backend, [torch.zeros(0, 6), torch.ones(2, 3)], [none, none])
    compare("batch_index_select_dim0", backend, torch.ones(8), none, [0, 0], [0, 2], [2, 4], False)


@pytest.mark.parametrize("count", [512, 513, 3000])
def test_invert_permute(backend, count):
    compare("invert_permute", backend, torch.randperm(count, dtype=torch.int32))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("scale", [1, 20, 70, 9000])
def test_integer_segment_sums_are_exact(backend, dtype, scale):
    largest = torch.iinfo(dtype).max // (4 * scale)
    values = torch.randint(-largest, largest, (8 * scale,), dtype=dtype)
    compare("segment_sum_csr", backend, scale, torch.tensor([1, 3, 3, 7]), values)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integer_segment_sums_of_every_length_wrap(backend, dtype):
    offsets, limits = torch.arange(70).cumsum(0), torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, (int(offsets[-1]),), dtype=dtype)
    expected = torch.stack([part.sum() for part in values.tensor_split(offsets[1:-1])]).to(dtype)
    assert torch.equal(sparse.segment_sum_csr(1, offsets.to(backend), values.to(backend)).cpu(), expected)


@pytest.mark.parametrize(("segments", "longest"), [(700, 2), (40, 90), (3, 60_000)])
def test_expand(backend, segments, longest):
    lengths, permute = torch.randint(longest, (segments,)), torch.randperm(segments)
    offsets = offsets_of(lengths), offsets_of(lengths[permute])
    compare("expand_into_jagged_permute", backend, permute, *offsets, int(lengths.sum()))


def test_expand_marks_what_no_row_fills(backend):
    arguments = on(backend, (torch.tensor([1, 0]), torch.tensor([0, 1, 3]), torch.tensor([1, 3, 5]), 6))
    assert sparse.expand_into_jagged_permute(*arguments).tolist() == [-1, 1, 2, 0, -1, -1]


def test_select_the_samples_of_one_key(backend):
    lengths, ids, weights = jagged_ids(1, 9)
    picks = torch.tensor([8, 0, 8], dtype=torch.int32)
    compare("keyed_jagged_index_select_dim1", backend, ids, lengths[0], offsets_of(lengths), picks, 9, weights)


@given(st.data())
def test_bucketize(backend, data):
    def choose(*options):
        return data.draw(st.sampled_from(options))

    features, world, dtype = choose(1, 3), choose(1, 2, 3, 8, 70), choose(torch.int32, torch.int64)
    options = {"keep_orig_idx": choose(False, False, True)}
    batches = torch.full((features,), choose(1, 9, 150))
    if choose(False, True):
        batches = options["batch_size_per_feature"] = torch.randint(40, (features,)) * (torch.arange(features) != 1)
    lengths, ids, weights = jagged_ids(1, int(batches.sum()), choose(1, 3, 40), rows=world * 30)
    ids[::7], ids[::11] = -ids[::7], torch.iinfo(dtype).max - ids[::11]
    if choose(False, True):
        options["total_num_blocks"] = torch.randint(1, 4, (features,)) * world
    if choose(False, True):
        options["block_bucketize_pos"] = [offsets_of(torch.randint(30, (world,))) for _ in range(features)]
    if choose(False, True):
        options["keep_orig_idx_per_feature"] = torch.arange(features) == 1
    sizes = torch.tensor([choose(0, 1, 7, 25) for _ in range(features)])
    flags = choose(False, True), choose(False, True)
    compare(BUCKETIZE, backend, lengths[0], ids.to(dtype), *flags, sizes, world, choose(None, weights), **options)


def test_bucketize_one_long_bag_among_empty_ones(backend):
    lengths = torch.zeros(600, dtype=torch.int32)
    lengths[[5, 301]] = torch.tensor([34_000, 3], dtype=torch.int32)
    compare(BUCKETIZE, backend, lengths, torch.randint(99, (34_003,)), True, True, torch.tensor([20, 2**62]), 4)


def test_bucketize_gives_what_fbgemm_gives(backend):
    """The expected values were recorded from FBGEMM 1.9."""
    ids, lengths = on(backend, (torch.tensor([0, 3, 4, 9, 10, 25, -1, -7, 11], dtype=torch.int32), torch.tensor([9])))

    def run(size, **options):
        return sparse.block_bucketize_sparse_features(lengths, ids, True, True, lengths * 0 + size, 3, **options)

    new_lengths, new_ids, _, positions, places = run(3)
    assert new_lengths.tolist() == [4, 4, 1]
    assert new_ids.tolist() == [0, 3, 1431655765, 1431655763, 0, 1, 3, 8, 3]
    assert (positions.tolist(), places.tolist()) == ([0, 3, 6, 7, 1, 2, 4, 5, 8], [0, 4, 5, 1, 6, 7, 2, 3, 8])
    uneven = {"block_bucketize_pos": [ids.new_tensor([0, 4, 6, 12])], "total_num_blocks": ids.new_tensor([6])}
    assert run(0, **uneven)[4].tolist() == [0, 2, 3, 4, 5, 1, 6, 7, 8]
    assert run(2, **uneven)[4].tolist() == [0, 1, 4, 6, 7, 5, 2, 3, 8]


def test_bucketize_leaves_ids_past_the_last_bag_in_place(backend):
    lengths, ids, sizes = on(backend, (torch.tensor([2, 1]), torch.tensor([7, 1, 6, 9, 2]), torch.tensor([5])))
    new_lengths, new_ids, _, _, places = sparse.block_bucketize_sparse_features(lengths, ids, False, True, sizes, 2)
    assert (new_lengths.tolist(), new_ids.tolist(), places.tolist()) == ([1, 0, 1, 1], [1, 2, 1, 9, 2], [1, 0, 2, 3, 4])


@given(st.data())
def test_regroup(backend, data):
    unit, dtype = data.draw(st.sampled_from([(1, torch.bfloat16), (4, torch.float32), (8, torch.float16)]))
    widths = st.lists(st.integers(0, 5).map(lambda n: n * unit), min_size=1, max_size=3)
    tensors, batch = data.draw(st.sampled_from([1, 3, 18])), data.draw(st.sampled_from([1, 70]))
    lengths = [data.draw(widths) for _ in range(tensors)]
    keys = [[f"{number}.{k}" for k in range(len(own))] for number, own in enumerate(lengths)]
    every = [key for own in keys for key in own]
    groups = [*data.draw(st.lists(st.lists(st.sampled_from(every), max_size=4), max_size=2)), every[::-1]]
    compare(
        "regroup_keyed_tensor", backend, [torch.randn(batch, sum(w)).to(dtype) for w in lengths], keys, lengths, groups
    )


def test_permute_pooled_embs_of_a_slice_by_tensors(backend):
    def sliced(pooled, offsets, permute):
        return sparse.permute_pooled_embs(torch.nn.functional.pad(pooled, (1, 2))[:, 1:-2], offsets, permute)

    offsets, permute = torch.tensor([0, 4, 1032]), torch.tensor([1, 0, 1])
    compare("permute_pooled_embs", backend, torch.randn(5, 1032), offsets, permute, function=sliced)


def test_batch_index_select_by_matrix(backend):
    indices = torch.tensor([4, 0, 4, 1, 1])
    compare("batch_index_select_dim0", backend, torch.randn(41), indices, [3, 0, 2], [5, 4, 2], [3, 3, 7], False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
def test_selections_sum_many_repeats_exactly(backend, dtype):
    """A sum in bf16 would stop at 256."""
    picks = torch.tensor([2, 0, 2, 2] * 1024, device=backend)
    matrix = torch.zeros(3, 2, dtype=dtype, device=backend, requires_grad=True)
    flat = torch.cat([matrix.flatten(), matrix.new_zeros(3)])
    by_batch = sparse.batch_index_select_dim0(flat, torch.cat([picks, picks[1:2]]), [len(picks), 1], [3, 1], [2, 3])
    for selected in by_batch, *sparse.group_index_select_dim0([matrix], [picks]):
        (grad,) = torch.autograd.grad(selected, matrix, torch.ones_like(selected))
        assert grad.tolist() == [[1024] * 2, [0] * 2, [3072] * 2]


def test_a_few_picks_of_many_rows(backend):
    picks = torch.tensor([899, 0, 4, 899, 899, 7])
    compare("group_index_select_dim0", backend, [torch.randn(900, 3)], [picks])
    compare("batch_index_select_dim0", backend, torch.randn(4500), picks, [3, 3], [900, 900], [2, 3], True)


def test_selections_have_second_derivatives(device):
    picks = torch.tensor([2, 0, 2, 1, 1], device=device)

    def select(flat):
        by_batch = sparse.batch_index_select_dim0(flat, picks, [3, 2], [3, 2], [2, 3])
        return by_batch.square(), sparse.group_index_select_dim0([flat.view(4, 3)], [picks])[0].square()

    assert torch.autograd.gradgradcheck(select, torch.randn(12, dtype=torch.double, device=device, requires_grad=True))


def test_unique_indices_of_any_value(backend):
    ids = torch.tensor([3, -1, 3, 2**63 - 1, -1, 5, 3, 3, 0])
    offsets = torch.tensor([0, 2, 3, 5, 6, 8, 9])
    compare("jagged_unique_indices", backend, torch.tensor([0, 0, 4, 8]), torch.tensor([0, 2, 2, 3]), offsets, ids)


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_bounds_check_repairs(backend, mode):
    given = torch.tensor([1, 5, -1, -3, 2, 4]), torch.tensor([0, 3, 2, 9, 4], dtype=torch.int32), torch.tensor([7])
    ids, offsets, warning = (tensor.to(backend, copy=True) for tensor in given)

    def run():
        sparse.bounds_check_indices(torch.tensor([3, 4], device=backend), ids, offsets, mode, warning)
        opspack.check()

    if mode == 1:
        with pytest.warns(RuntimeWarning, match="repaired 6 bad"):
            run()
    else:
        run()
    repaired = [[1, 0, -1, 0, 2, 0], [0, 3, 3, 6, 6], [6 if mode == 1 else 7]]
    assert [ids.tolist(), offsets.tolist(), warning.tolist()] == (
        [t.tolist() for t in given] if mode == 3 else repaired
    )


@pytest.mark.parametrize(("id_type", "offset_type"), [(torch.int64, torch.int32), (torch.int32, torch.int64)])
def test_bounds_check_finds_each_lone_fault(backend, id_type, offset_type):
    device = backend
    sound_ids, sound_offsets = [2, -1, 0] * 7 + [8, 3] * 9, [0, 4, 21, 21, 39]

    def repairs(ids, offsets):
        ids, offsets = (
            torch.tensor(own, dtype=dtype, device=device).repeat_interleave(2)[::2]
            for own, dtype in ((ids, id_type), (offsets, offset_type))
        )
        warning = torch.tensor([7], device=device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)
            sparse.bounds_check_indices(torch.tensor([3, 9], device=device), ids, offsets, 1, warning)
            opspack.check()
        return int(warning)

    assert repairs(sound_ids, sound_offsets) == 0
    for at, value in (0, 3), (20, 3), (21, 9), (38, 9), (38, -2):
        assert repairs([*sound_ids[:at], value, *sound_ids[at + 1 :]], sound_offsets) == 1
    for at, value in (0, -1), (1, -4), (3, 20), (3, 40), (4, 38), (4, 40):
        assert repairs(sound_ids, [*sound_offsets[:at], value, *sound_offsets[at + 1 :]]) == 1


def test_bounds_check_with_a_batch_size_for_each_feature(backend):
    rows, ids, offsets, warning, first_bags = on(
        backend, list(map(torch.tensor, ([3, 9], [5, 5, 5, 5], [0, 1, 2, 4], [0], [0, 1, 3])))
    )
    sparse.bounds_check_indices(rows, ids, offsets, 2, warning, None, first_bags)
    assert ids.tolist() == [0, 5, 5, 5]


@pytest.mark.parametrize("first_bags", [[0, -1, 4], [0, 3, 1], [0, 2, 2**62]])
def test_bad_batch_offsets_cost_no_id(backend, monkeypatch, first_bags):
    rows, ids, offsets, warning, first_bags = on(
        backend, list(map(torch.tensor, ([100, 3], [50, 60, 1, 7], [0, 2, 1, 3, 4], [0], first_bags)))
    )
    with pytest.raises(ValueError, match="B_offsets"):
        with monkeypatch.context() as patch:
            if dispatch.NATIVE.get(backend) == "cuda":  # As on a GPU, the error comes after all kernels.
                patch.setattr(faults, "poll_thread", lambda: None)
            sparse.bounds_check_indices(rows, ids, offsets, 2, warning, None, first_bags)
        faults.poll_thread()
        opspack.check()
    assert (ids.tolist(), offsets.tolist()) == ([50, 60, 1, 7], [0, 2, 1, 3, 4])


@given(
    shapes=st.lists(st.sampled_from([(), (0,), (1,), (3,), (64,), (1030,), (4100,), (2, 5)]), max_size=40),
    dtype=st.sampled_from([torch.bool, torch.float16, torch.float32, torch.complex128]),
    view=st.sampled_from([lambda x: x[:5], lambda x: x[1::2], lambda x: x[:5].movedim(0, -1).clone().movedim(-1, 0)]),
)
def test_group_select_of_many_matrices(backend, shapes, dtype, view):
    inputs = [view(torch.randint(-1, 2, (10, *shape), device=backend).to(dtype)) for shape in shapes]
    indices = [torch.randint(5, (n % 7,), device=backend) for n in range(len(shapes))]
    for _ in range(2):
        torch.testing.assert_close(
            sparse.group_index_select_dim0(inputs, indices), [*map(torch.Tensor.__getitem__, inputs, indices)]
        )


@pytest.mark.parametrize("width", [0, 3])
def test_group_select_names_a_bad_index_of_a_late_matrix(backend, width):
    indices = [torch.tensor([0, 1, 2 if n == 37 else 0], device=backend) for n in range(40)]
    with pytest.raises(IndexError, match=r"indices_group\[37\]\[2\] = 2 .* len\(input_group\[37\]\)"):
        sparse.group_index_select_dim0([torch.ones(2, width, device=backend)] * 40, indices)
        faults.check()


@pytest.mark.parametrize("compiled", [False, True])
def test_group_select_gives_gradients_to_those_that_need_them(device, compiled):
    """One input has no gradient, one is given twice, one result is not used, and the indices are overwritten."""
    fixed, trained, unused = (torch.ones(3, 2, device=device, requires_grad=n > 0) for n in range(3))

    def select(indices):
        return sparse.group_index_select_dim0([fixed, trained, trained, unused], [indices] * 4)[:3]

    select = torch.compile(select, fullgraph=True, backend="aot_eager") if compiled else select
    results = select(indices := torch.tensor([2, 2, 0], device=device))
    indices.fill_(1)
    sum(results).sum().backward()
    assert trained.grad[:, 0].tolist() == [2, 0, 4] and unused.grad is None and not results[0].requires_grad
