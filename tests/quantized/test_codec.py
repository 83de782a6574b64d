"""Row-wise quantization and its inverse."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from opspack.quantized import FloatToFused8BitRowwiseQuantized as encode_8
from opspack.quantized import FloatToFusedNBitRowwiseQuantizedSBHalf as encode_n
from opspack.quantized import Fused8BitRowwiseQuantizedToFloatOrHalf as decode_8
from opspack.quantized import FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf as decode_n
from tests.quantized import plain


@pytest.mark.parametrize("bits", [8, 4, 2])
@given(dim=st.sampled_from([1, 2, 3, 7, 8, 12, 16, 31, 33, 128, 515, 1028]), last=st.booleans())
def test_n_bits(backend, bits, dim, last):
    values = plain.hard_values(dim)
    codes, pair = plain.encode(values, bits)
    packed = encode_n(values.to(backend), bits, last)
    assert torch.equal(packed.cpu(), torch.cat([codes, pair] if last else [pair, codes], 1))
    expected = plain.decode(codes, pair, bits, codes.shape[1] * 8 // bits).float()
    assert torch.equal(decode_n(packed, bits, scale_bias_last=last).cpu(), expected)


@pytest.mark.parametrize(("dtype", "number"), [(torch.float32, 0), (torch.float16, 1), (torch.bfloat16, 5)])
@given(dim=st.sampled_from([1, 5, 8, 20, 129, 4100]))
def test_8_bits(backend, dtype, number, dim):
    values = plain.hard_values(dim).to(dtype) + 0  # No -0, whose place beside 0 NumPy leaves open.
    codes, pair = plain.encode(values, 8, np.float32)
    packed = encode_8(values.to(backend))
    assert torch.equal(packed.cpu(), torch.cat([codes, pair], 1))
    expected = plain.decode(codes, pair, 8, dim, np.float32).float().to(dtype)
    assert torch.equal(decode_8(packed, number).cpu(), expected)
    assert torch.equal(decode_8(packed.roll(8, 1), dtype, scale_bias_last=False).cpu(), expected)


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_error_is_half_a_step(device, bits):
    values = torch.randn(300, 64, device=device)
    step = (values.amax(1) - values.amin(1)) / (2**bits - 1)
    error = (decode_n(encode_n(values, bits), bits) - values).abs().amax(1)
    assert (error <= step / 2 + values.abs().amax(1) * 2**-9).all()  # Scale and bias are rounded to fp16.


def test_8_bit_decoder_reads_table_rows(device):
    rows = encode_n(torch.randn(5, 12, device=device), 8, scale_bias_last=False)
    assert torch.equal(decode_8(rows, 0, False, False).cpu(), plain.unpack(rows, "int8", 12).float())


@pytest.mark.parametrize("shape", [(8,), (2, 3, 8), (0, 8), (3, 0), (2, 0, 8)])
def test_leading_dimensions_and_empty(backend, shape):
    values = torch.randn(shape, device=backend)
    packed = encode_8(values)
    assert packed.shape == (*shape[:-1], shape[-1] + 8)
    torch.testing.assert_close(decode_8(packed), values, atol=0.02, rtol=0)
    assert values.numel() or not packed.any()


def test_strided_and_unaligned(backend):
    values = torch.randn(6 * 32 + 1, device=backend)[1:].view(6, 32)
    for view in values, values[::2], values[:, ::2], values.t():
        packed = encode_n(view, 4)
        assert torch.equal(packed.cpu(), torch.cat(plain.encode(view, 4), 1))
        shifted = torch.cat([packed.new_zeros(1), packed.flatten()])[1:].view(packed.shape)
        assert torch.equal(decode_n(shifted, 4), decode_n(packed, 4))
        assert torch.equal(decode_n(packed.repeat_interleave(2, 1)[:, ::2], 4), decode_n(packed, 4))


def test_zeros_and_values_that_are_not_finite(backend):
    """Every backend gives these bytes. A row that holds a NaN decodes to NaN, and spoils no other."""
    nan, inf = torch.nan, torch.inf
    values = torch.tensor([[0.0, -0.0, 0.0, 0.0], [1, nan, 2, 3], [1, -nan, 2, 3], [0, inf, 1, 2], [0, 15, 1, 2]])
    packed = encode_n(values.to(backend), 4)
    assert packed.tolist() == [
        [0, 0, 0, 0x3C, 0, 0x80],
        *[[0, 0, 0, 0x7E, 0, 0x7E]] * 2,
        [0, 0, 0, 0x7C, 0, 0],
        [0xF0, 0x21, 0, 0x3C, 0, 0],
    ]
    assert decode_n(packed, 4).isnan().all(1).tolist() == [False, True, True, True, False]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: encode_n(torch.ones(2, 8), 3), ValueError, "bit_rate is 3; use 2, 4 or 8"),
        (lambda: encode_8(torch.ones(2, 8).long()), TypeError, "input must be .* got torch.int64"),
        (lambda: encode_8(torch.ones(())), ValueError, "at least one dimension"),
        (lambda: decode_8(torch.ones(2, 16)), TypeError, "input must be torch.uint8"),
        (lambda: decode_8(torch.ones(2, 7, dtype=torch.uint8)), ValueError, "rows of 7 bytes"),
        (lambda: decode_n(torch.ones(2, 8, dtype=torch.uint8), 4, 2), ValueError, "output_dtype is 2"),
        (lambda: decode_n(torch.ones(2, 8, dtype=torch.uint8), 4, torch.int8), TypeError, "output_dtype must be"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_decoding_rounds_once(backend):
    """3 x scale lies halfway between two floats, so a bias too small to show even in fp64 decides the rounding."""
    headers = torch.tensor([[1 + 2**-23, -(2**-90)], [1 + 2**-23, 2**-90]]).view(torch.uint8)
    packed = torch.cat([torch.full((2, 1), 3, dtype=torch.uint8), headers], 1)
    assert decode_8(packed.to(backend)).tolist() == [[3 + 2**-22], [3 + 2**-21]]
