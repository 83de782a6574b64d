"""Tensors of more than 2^31 elements on a GPU, each test within 12 GiB. The other backends run the same code small."""

import pytest
import torch

import opspack
from tests.attention import plain as attention
from tests.conftest import CUDA
from tests.jagged.cases import assert_matches
from tests.quantized import plain as quantized
from tests.tbe import plain as tbe

pytestmark = pytest.mark.parametrize("backend", ["cpu", CUDA], indirect=True)

TAIL = 40  # Rows past the edge.


@pytest.fixture
def edge(backend):
    yield 2**31 if backend == "cuda" else 2**14
    torch.cuda.empty_cache()


def noise(device, *shape):
    return torch.empty(shape, dtype=torch.uint8, device=device).random_()


def halves(device, *shape):
    return torch.empty(shape, dtype=torch.float16, device=device).normal_()


def test_padding_rows_past_2_to_the_31(backend, edge):
    values, offsets = noise(backend, edge + TAIL), torch.tensor([0, 3, edge + 8, edge + TAIL], device=backend)
    assert torch.equal(opspack.jagged_1d_to_dense(values, offsets, 32)[2], values[-32:])
    length = edge // 2 + 1  # So the last segment's places lie past the edge.
    padded = opspack.jagged_1d_to_dense(values, offsets, length, 7)
    assert torch.equal(padded[1], values[3 : 3 + length]) and torch.equal(padded[2, :32], values[-32:])
    assert padded[2, 32:].eq(7).all()
    back = opspack.dense_to_jagged(padded, offsets)
    assert torch.equal(back[-32:], values[-32:]) and not back[3 + length : -32].any()


def test_selecting_rows_past_2_to_the_31(backend, edge):
    values, lengths = noise(backend, edge + TAIL), torch.tensor([edge + 8, 32], device=backend)
    swapped, new_lengths = opspack.jagged_index_select(values, lengths, lengths.new_tensor([1, 0]))
    assert new_lengths.tolist() == [32, edge + 8]
    assert torch.equal(swapped[:32], values[-32:]) and torch.equal(swapped[32:], values[:-32])
    del swapped
    sliced, _ = opspack.jagged_slice(values, lengths, lengths.new_tensor([edge + 2, 5]), 4)
    assert torch.equal(sliced, torch.cat([values[edge + 2 : edge + 6], values[-27:-23]]))
    mask = torch.ones(len(values), dtype=torch.bool, device=backend)
    mask[0], mask[-2] = False, False
    kept, new_lengths = opspack.masked_select_jagged_1d(values, lengths, mask)
    assert new_lengths.tolist() == [edge + 7, 31]
    assert torch.equal(kept[:-1], values[1:-2]) and kept[-1] == values[-1]


def test_concat_and_split_past_2_to_the_31(backend, edge):
    a, a_offsets = noise(backend, edge + TAIL), torch.tensor([0, edge + 8, edge + TAIL], device=backend)
    b, b_offsets = noise(backend, 9), torch.tensor([0, 4, 9], dtype=torch.int32, device=backend)
    joined = opspack.jagged_concat(a, a_offsets, b, b_offsets)
    assert torch.equal(joined[edge:], torch.cat([a[edge:-32], b[:4], a[-32:], b[4:]]))
    assert all(map(torch.equal, opspack.jagged_split(joined, a_offsets, b_offsets), (a, b)))


def reductions(values, offsets):
    """A case for each gradient kernel: a function of the jagged values, and the same of the last segment alone."""
    weights, dense = halves(values.device, 2, TAIL), halves(values.device, 2, TAIL, 64)
    return {
        "mean": (lambda: opspack.jagged_reduce(values, offsets, "mean"), lambda x: x.mean(0)),
        "max": (lambda: opspack.jagged_reduce(values, offsets, "max"), lambda x: x.amax(0)),
        "vector": (
            lambda: opspack.batched_dense_vec_jagged_2d_mul(weights, values, offsets),
            lambda x: weights[1].cpu().double() @ x,
        ),
        "add": (lambda: opspack.jagged_dense_elementwise_add(values, offsets, dense), lambda x: x + dense[1].cpu()),
    }


@pytest.mark.parametrize("name", ["mean", "max", "vector", "add"])
def test_jagged_gradients_past_2_to_the_31(backend, edge, name):
    rows = edge // 64 + TAIL
    values, offsets = halves(backend, rows, 64).requires_grad_(), torch.tensor([0, rows - TAIL, rows], device=backend)
    function, of_tail = reductions(values, offsets)[name]
    result, tail = function()[1], values.detach()[-TAIL:].cpu().double().requires_grad_()
    assert_matches(result, expected := of_tail(tail), torch.float16)
    weight = torch.randn_like(result)
    (grad,), (wanted,) = torch.autograd.grad(result, values, weight), torch.autograd.grad(expected, tail, weight.cpu())
    assert_matches(grad[-TAIL:], wanted, torch.float16)
    assert not grad[-5 * TAIL : -TAIL].any()


def test_permuting_ids_past_2_to_the_31(backend, edge):
    values, lengths = noise(backend, edge + TAIL), torch.tensor([[edge // 2, edge // 2 + 8], [12, 20]], device=backend)
    swap = lengths.new_tensor([1, 0])
    _, permuted, _ = opspack.permute_2D_sparse_data(swap, lengths.int(), values)
    assert torch.equal(permuted[:32], values[-32:]) and torch.equal(permuted[32:], values[:-32])
    del permuted
    lengths = lengths.flatten()
    offsets = opspack.asynchronous_complete_cumsum(lengths)
    picked, _ = opspack.keyed_jagged_index_select_dim1(values, lengths, offsets, swap, 2)
    assert torch.equal(picked[-32:], values[-32:].roll(20))
    places = opspack.expand_into_jagged_permute(swap[:1] + 2, offsets, lengths.new_tensor([0, 20]), 20)
    assert places.tolist() == [*range(edge + 20, edge + TAIL)]


def test_regrouping_past_2_to_the_31(backend, edge):
    pooled = noise(backend, edge // 128 + TAIL, 128)
    assert torch.equal(opspack.permute_pooled_embs(pooled, [0, 48, 128], [1, 0])[-99:], pooled[-99:].roll(80, 1))
    (narrow,) = opspack.regroup_keyed_tensor([pooled], [["a", "b"]], [[125, 3]], [["b"]])
    assert torch.equal(narrow, pooled[:, 125:])
    picks = torch.tensor([len(pooled) - 1, 0], dtype=torch.int32, device=backend)
    ends = torch.stack([pooled[-1], pooled[0]])
    assert torch.equal(opspack.group_index_select_dim0([pooled], [picks])[0], ends)
    assert torch.equal(
        opspack.batch_index_select_dim0(pooled.view(-1), picks, [2], [len(pooled)], [128]), ends.view(-1)
    )


def test_bucketized_weights_past_2_to_the_31(backend, edge):
    count = edge // 256 + TAIL
    ids, weights = torch.arange(count, device=backend) % 2, noise(backend, count, 256)
    lengths, sizes = ids.new_tensor([count]), ids.new_tensor([1])
    _, _, moved, _, _ = opspack.block_bucketize_sparse_features(lengths, ids, False, False, sizes, 2, weights)
    assert torch.equal(moved[: count // 2], weights[::2]) and torch.equal(moved[count // 2 :], weights[1::2])


def test_segment_sums_past_2_to_the_31(backend, edge):
    values = torch.zeros(edge + TAIL, dtype=torch.int32, device=backend)
    values[edge:] = torch.arange(TAIL, device=backend)
    offsets = edge // 8 + torch.tensor([-2, 1, 5], dtype=torch.int32, device=backend)
    assert opspack.segment_sum_csr(8, offsets, values).tolist() == [sum(range(8)), sum(range(8, TAIL))]


@pytest.mark.parametrize("width", [256, 255])
def test_masked_copies_past_2_to_the_31(backend, edge, width):
    rows = edge // width + TAIL
    values, reverse = noise(backend, rows, width), torch.arange(rows, dtype=torch.int32, device=backend).flip(0)
    table = opspack.masked_index_put_(torch.zeros_like(values), reverse, values)
    assert torch.equal(table[-99:], values[:99].flip(0)) and torch.equal(table[:99], values[-99:].flip(0))
    count = torch.tensor([rows - 1], device=backend)
    back = opspack.masked_index_select_(torch.zeros_like(values), reverse, table, count)
    assert torch.equal(back[:-1], values[:-1]) and not back[-1].any()


def test_buffer_pair_past_2_to_the_31(backend, edge):
    pair = opspack.HostDeviceBufferPair((edge // 256 + TAIL, 256), torch.uint8, device=backend)
    pair.dev[-3:] = noise(backend, 3, 256)
    pair.sync_to_host([len(pair.host) - 1])
    assert torch.equal(pair.host[-1], pair.dev[-1].cpu()) and not pair.host[-3:-1].any()
    pair.sync_to_device()
    assert torch.equal(pair.dev[-3:].cpu(), pair.host[-3:]) and not pair.dev[-3:-1].any()


@pytest.mark.parametrize("dim", [128, 127])
def test_codec_past_2_to_the_31(backend, edge, dim):
    values = halves(backend, edge // dim + TAIL, dim)
    codes, pair = quantized.encode(values[-99:], 8)
    packed = opspack.FloatToFusedNBitRowwiseQuantizedSBHalf(values, 8)
    assert torch.equal(packed[-99:].cpu(), torch.cat([codes, pair], 1))
    del values
    decoded = opspack.FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf(packed, 8, torch.float16)
    assert torch.equal(decoded[-99:].cpu(), quantized.decode(codes, pair, 8, dim).float().half())


@pytest.mark.parametrize("pooling", ["sum", "none"])
def test_quantized_output_past_2_to_the_31(backend, edge, pooling):
    batch = edge // 256 + TAIL
    module = quantized.build([(50, 256, "int4")], backend, pooling=pooling, output_dtype=torch.float16)
    offsets = torch.arange(batch + 1, dtype=torch.int32, device=backend)
    indices = offsets[:-1] % 50
    tbe.assert_close(module(indices, offsets)[-99:], quantized.tables_of(module)[0][indices[-99:].long()])


def test_inplace_update_past_2_to_the_31(backend, edge):
    rows = edge // 256 + TAIL
    described, (table,) = quantized.describe([(rows, 252, "int8")], device=backend)
    payload, numbers = noise(backend, rows, 256), torch.arange(rows, device=backend)
    opspack.emb_inplace_update(*described, payload.view(-1), numbers.int() * 0, numbers.int().flip(0), numbers * 256)
    assert torch.equal(table[-99:], payload[:99].flip(0)) and torch.equal(table[:99], payload[-99:].flip(0))


def test_attention_past_2_to_the_31(backend, edge):
    """One sequence lies across the edge. The backward has few queries and a narrow v, to save memory."""
    k = halves(backend, edge // 256 + TAIL, 2, 128)
    offsets, own = torch.tensor([len(k) - 2 * TAIL, len(k)], device=backend), slice(-2 * TAIL, None)
    out = opspack.jagged_attention(k, k, k, offsets)
    expected = attention.attention(*[k[own].double()] * 3, offsets - offsets[0])
    torch.testing.assert_close(out[own].double(), expected, rtol=0, atol=5e-3)
    assert not out[:8].any() and not out[-2 * TAIL - 8 : -2 * TAIL].any()
    del out
    q, v, grad = halves(backend, 9, 2, 128), halves(backend, len(k), 2, 8), halves(backend, 9, 2, 8)
    cached = {"q_offsets": offsets.new_tensor([0, 9])}
    out, q_grad, k_grad, v_grad = attention.differentiate(opspack.jagged_attention, (q, k, v, offsets), cached, grad)
    small = q.double(), k[own].double(), v[own].double(), offsets - offsets[0]
    expected = attention.differentiate(attention.attention, small, cached, grad)
    attention.assert_close((out, q_grad, k_grad[own], v_grad[own]), expected, torch.float16)
