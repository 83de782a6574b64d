"""Attention under the compiler, export, checkpointing and CUDA graphs."""

import io
from dataclasses import replace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspack
from tests import graphs
from tests.attention import plain
from tests.attention.plain import Case, check

each_activation = pytest.mark.parametrize("activation", ["softmax", "silu"])
MARKED = Case(targets=(1, 0, 3, 0, 20), dtype=torch.float16)


@each_activation
def test_opcheck(device, activation):
    (q, k, v, offsets), keywords = MARKED.arguments(device)
    rest = offsets, None, keywords["num_targets"], activation, True, None, 2.0, 9, 1, None
    out, log_sums = torch.ops.opspack.jagged_attention(q, k, v, *rest)
    torch.library.opcheck(torch.ops.opspack.jagged_attention_backward, (out + 1, out, log_sums, q, k, v, *rest))
    torch.library.opcheck(torch.ops.opspack.jagged_attention, (*[x.requires_grad_() for x in (q, k, v)], *rest))


@each_activation
def test_one_graph_serves_every_batch(device, activation):
    compiled = torch.compile(opspack.jagged_attention, fullgraph=True, dynamic=True)
    for lengths, stance in ((5, 0, 37, 4), "default"), ((90, 3, 3, 8, 11, 30), "fail_on_recompile"):
        sizes = {"window": lengths[0] + 6, "max_length": 100 + max(lengths)}
        options, targets = {"activation": activation, "divisor": 4.0, **sizes}, tuple(n // 3 for n in lengths)
        with torch.compiler.set_stance(stance):
            check(replace(MARKED, lengths=lengths, targets=targets, options=options), device, compiled)


class Layer(torch.nn.Module):
    """q, k and v are views of one projection."""

    def __init__(self, attend=opspack.jagged_attention):
        super().__init__()
        self.projection, self.attend = torch.nn.Linear(8, 2 * 3 * 16), attend

    def forward(self, x, offsets):
        return self.attend(*self.projection(x).unflatten(1, (3, 2, 16)).unbind(1), offsets).flatten(1)


def test_a_compiled_layer_under_autocast_and_checkpointing(device):
    layer, reference = Layer().to(device), Layer(plain.attention).to(device)
    reference.load_state_dict(layer.state_dict())
    x, offsets = torch.randn(50, 8, device=device), torch.tensor([0, 9, 9, 45], device=device)

    @torch.compile(fullgraph=True)
    def loss():
        with torch.autocast(device, torch.bfloat16):
            return checkpoint(layer, x, offsets, use_reentrant=False).float().square().sum()

    loss().backward()
    reference(x, offsets).square().sum().backward()
    expected = reference.projection.weight.grad
    torch.testing.assert_close(layer.projection.weight.grad, expected, rtol=0, atol=0.02 * float(expected.abs().max()))


def test_a_saved_program_takes_other_batches():
    layer, stored = Layer(), io.BytesIO()
    shapes = [{0: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(layer, (torch.randn(9, 8), torch.tensor([0, 4, 9])), dynamic_shapes=shapes)
    torch.export.save(program, stored)
    other = torch.randn(70, 8), torch.tensor([0, 1, 1, 60, 66])
    assert torch.equal(torch.export.load(io.BytesIO(stored.getvalue())).module()(*other), layer(*other))


@pytest.mark.gpu
@each_activation
def test_a_cuda_graph_follows_its_offsets(activation):
    (*heads, offsets), keywords = Case(options={"activation": activation}, dtype=torch.float16).arguments("cuda")
    grad = torch.randn_like(heads[2])
    plain.differentiate(opspack.jagged_attention, (*heads, offsets), keywords, grad)
    with graphs.capture("cuda") as graph:
        found = plain.differentiate(opspack.jagged_attention, (*heads, offsets), keywords, grad)
    offsets.copy_(torch.tensor([0, 80, 81, 81, 90, 100]))
    graph.replay()
    expected = plain.differentiate(plain.attention, (*[x.double() for x in heads], offsets), keywords, grad)
    plain.assert_close(found, expected, torch.float16)
