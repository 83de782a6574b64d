"""The ops that FBGEMM's CPU build lacks, and so are not in the recording, and gradients through `torch.ops.fbgemm`."""

import pytest
import torch

from opspack.compat import ops
from tests.compat import recording
from tests.compat.recording import KEYED, POOLED, wave
from tests.sparse import plain
from tests.sparse.cases import NAMES, arguments, compare, on

fbgemm, t = torch.ops.fbgemm, torch.tensor


def compiled(function):
    return torch.compile(lambda *args: function(*args), fullgraph=True, backend="aot_eager")


each_mode = pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])


def test_every_op_is_defined():
    assert all(getattr(fbgemm, name).default._schema.name == f"fbgemm::{name}" for name in ops.KERNELS)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "permute_pooled_embs"])
def test_sparse_op(device, name):
    compare(name, device, *arguments()[name], function=getattr(fbgemm, name))


@each_mode
def test_permute_multi_embedding(device, wrap):
    def run(pooled, *keyed):
        permutes, *shapes = fbgemm.kt_regroup_arguments(pooled[0], *keyed)
        return wrap(fbgemm.permute_multi_embedding)(pooled, permutes.clone(), *shapes)

    compare("regroup_keyed_tensor", device, POOLED, *KEYED, function=run)


@each_mode
def test_a_changed_routing_is_read_again(device, wrap):
    pooled, *routing = on(device, [tensor.clone() for tensor in recording.BLOCKS])
    for order in [2, 0, 1], [1, 0, 2]:
        routing[1].copy_(t(order))
        actual = wrap(fbgemm.permute_pooled_embs_auto_grad)(pooled, *routing)
        torch.testing.assert_close(actual, plain.permute_pooled_embs(pooled, [0, 1, 4, 6], order))


@each_mode
def test_gradient_of_a_jagged_op(device, wrap):
    values, offsets, dense = on(device, (recording.VALUES, recording.OFFSETS, recording.DENSE))
    wrap(fbgemm.jagged_dense_elementwise_add_jagged_output)(values, [offsets], dense)[0].sum().backward()
    assert values.grad.eq(1).all()
    assert dense.grad[:, :, 0].tolist() == [[1, 1], [0, 0], [1, 1], [1, 0]]


@each_mode
def test_masked_index_ops_write_in_place(device, wrap):
    values, indices, count = wave(3, 4).to(device), t([2, -1, 0], device=device), t([2], device=device).int()
    put, selected = torch.zeros_like(values), torch.zeros_like(values)
    assert torch.equal(wrap(fbgemm.masked_index_put)(put, indices, values, count), put)
    wrap(fbgemm.masked_index_select)(selected, indices, values, count)
    zeros = [0] * 4
    assert (put.tolist(), selected.tolist()) == ([zeros, zeros, values[0].tolist()], [values[2].tolist(), zeros, zeros])


def test_bounds_check_indices(device):
    rows, indices, offsets, warning = on(device, (t([3]), t([1, 5]), t([0, 2]), t([0])))
    fbgemm.bounds_check_indices(rows, indices, offsets, 2, warning, max_B=1, bounds_check_version=2)
    assert indices.tolist() == [1, 0]


def test_decoding_with_scale_and_bias_in_front():
    decoded = fbgemm.FusedNBitRowwiseQuantizedSBHalfFrontToFloatOrHalf(recording.CODES.roll(4), 8, 1)
    torch.testing.assert_close(decoded, (recording.CODES[:, :4] * 0.25 - 1).half())


def test_ops_can_be_scripted():
    unit = torch.jit.CompilationUnit("def run(x):\n    return torch.ops.fbgemm.asynchronous_complete_cumsum(x)\n")
    assert unit.run(t([2, 3])).tolist() == [0, 2, 5]


def test_the_codec_saturates_and_undoes_its_scale():
    from fbgemm_gpu.quantize_comm import QuantizedCommCodec
    from fbgemm_gpu.split_embedding_configs import SparseType

    codec = QuantizedCommCodec(SparseType.FP16, loss_scale=1024.0)
    encoded = codec.encode(t([2.0**-30, 1e6]))
    assert encoded.dtype == torch.float16
    assert codec.decode(encoded).tolist() == [2.0**-30, 65504 / 1024]
    with pytest.raises(NotImplementedError, match=r"comm_precision=<SparseType\.MX4"):
        QuantizedCommCodec(SparseType.MX4)


def test_the_int8_codec(device):
    from fbgemm_gpu.quantize_comm import QuantizedCommCodec, SparseType

    codec = QuantizedCommCodec(SparseType.INT8, loss_scale=8.0)
    values, context = wave(8, 12).to(device), codec.create_context()
    encoded = codec.encode(values, context)
    assert (encoded.dtype, len(encoded)) == (codec.quantized_dtype, codec.calc_quantized_size(96, context))
    rows = values.view(3, 32)
    half_steps = (rows.amax(1, keepdim=True) - rows.amin(1, keepdim=True)) / 255 / 2
    assert ((codec.decode(encoded, context).view(3, 32) - rows).abs() <= half_steps + 1e-6).all()
    assert codec.decode(codec.encode(values[:0], context), context).shape == (0,)
    with pytest.raises(ValueError, match="rows of 32, but there are 12 elements"):
        codec.encode(values[0], context)


def test_arguments_that_only_fbgemms_ops_take(device):
    floats, ids = t([[0.5, 2], [1, 4]], device=device), torch.arange(3, device=device)
    assert fbgemm.asynchronous_complete_cumsum(floats).tolist() == [[0, 0.5, 2.5], [0, 1, 5]]
    assert fbgemm.asynchronous_complete_cumsum(floats[0, :0]).tolist() == [0]
    assert fbgemm.asynchronous_inclusive_cumsum(floats).tolist() == [[0.5, 2.5], [3.5, 7.5]]
    assert fbgemm.asynchronous_exclusive_cumsum(floats).tolist() == [[0, 0.5], [2.5, 3.5]]
    assert fbgemm.segment_sum_csr(0, ids, ids[:0]).tolist() == [0, 0]
    lengths, values, _ = fbgemm.permute_1D_sparse_data(ids.flip(0), ids[None], ids)
    assert (lengths.tolist(), values.tolist()) == ([2, 1, 0], [1, 2, 0])


def test_serving_reads_no_routing_back(device, monkeypatch):
    with torch.inference_mode():
        pooled = [tensor.detach().to(device) for tensor in POOLED]
        routing = fbgemm.kt_regroup_arguments(pooled[0], *KEYED)
        with monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", None)
            actual = fbgemm.permute_multi_embedding(pooled, *routing)
    torch.testing.assert_close(actual, plain.regroup_keyed_tensor(pooled, *KEYED))


def test_helpers():
    from fbgemm_gpu.quantize_utils import bf16_to_fp32, fp32_to_bf16_with_clamp
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from fbgemm_gpu.tbe.cache import CacheAlgorithm  # noqa: F401
    from fbgemm_gpu.tbe.config import WeightDecayMode  # noqa: F401
    from fbgemm_gpu.tbe.utils import generate_requests, get_table_batched_offsets_from_dense

    assert bf16_to_fp32(fp32_to_bf16_with_clamp(t([torch.inf]))).item() == torch.finfo(torch.bfloat16).max
    assert EmbOptimType.PARTIAL_ROWWISE_ADAM.state_size_table(8) == {"momentum1": 8, "momentum2": 1}
    ids, offsets = get_table_batched_offsets_from_dense(torch.arange(6).view(1, 2, 3), use_cpu=True)
    assert (ids.tolist(), offsets.tolist()) == ([*range(6)], [0, 3, 6])
    with pytest.raises(NotImplementedError, match="generate_requests"):
        generate_requests()
