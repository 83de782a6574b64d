"""The same bytes as FBGEMM. These are skipped where it is not installed."""

from pathlib import Path

import pytest
import torch

from opspack import Table, quantized
from tests.quantized import plain
from tests.tbe import plain as tbe

fbgemm = pytest.importorskip("fbgemm_gpu", reason="FBGEMM is not installed", exc_type=(ImportError, OSError))


@pytest.mark.parametrize("dim", [8, 24, 136])
@pytest.mark.parametrize("bits", [None, 8, 4, 2])
def test_codec(device, dim, bits):
    values = torch.cat([plain.hard_values(dim, 300), torch.randn(300, dim) * 1e6, torch.randn(300, dim) * 5e37])
    names = "FloatToFused8BitRowwiseQuantized", "Fused8BitRowwiseQuantizedToFloatOrHalf"
    if bits:
        names = "FloatToFusedNBitRowwiseQuantizedSBHalf", "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf"
    options = [bits] if bits else []
    (encode, decode), (their_encode, their_decode) = (
        [getattr(library, name) for name in names] for library in (quantized, torch.ops.fbgemm)
    )
    packed = their_encode(values, *options)
    assert torch.equal(encode(values.to(device), *options).cpu(), packed)
    for number in 0, 1:
        ours, theirs = decode(packed.to(device), *options, number).cpu(), their_decode(packed, *options, number)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("alignment", [1, 16])
def test_reads_and_updates_its_tables(device, alignment):
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as theirs

    formats = {format: format for format in ("int8", "int4", "int2", "fp16", "fp32")}
    peer = theirs.IntNBitTableBatchedEmbeddingBagsCodegen(
        [(name, 20, 24, theirs.SparseType(name), theirs.EmbeddingLocation.HOST) for name in formats],
        device="cpu",
        output_dtype=theirs.SparseType.FP32,
        row_alignment=alignment,
    )
    peer.initialize_weights()
    views = [rows for rows, _ in peer.split_embedding_weights(split_scale_shifts=False)]
    module = quantized.QuantizedTableBatchedEmbedding([Table(name, 20, 24) for name in formats], formats, device=device)
    for name, view in zip(formats, views, strict=True):
        rows = plain.pack(torch.randn(20, 24), name)
        view[:, : rows.shape[1]] = rows
        module.load_packed(name, view)
    indices, offsets = (tensor.int() for tensor in tbe.draw([20] * 5, 6, 7))
    tbe.assert_close(module(indices.to(device), offsets.to(device)).cpu(), peer(indices, offsets), 7)

    torch.ops.load_library(Path(fbgemm.__file__).with_name("fbgemm_gpu_embedding_inplace_ops.so"))
    described = peer.weights_uvm, peer.weights_placements, peer.weights_offsets, peer.weights_tys, peer.D_offsets
    ours, updates = peer.weights_host.clone(), plain.draw_updates(views, 12)
    quantized.emb_inplace_update(ours, *described, *updates, alignment)
    torch.ops.fbgemm.emb_inplace_update(peer.weights_host, *described, *updates, alignment)
    assert torch.equal(ours, peer.weights_host)
