"""The step on dense parameters, many to a launch."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import opspack
from opspack.optim import dense, kernels
from opspack.runtime import cuda, nvrtc
from opspack.runtime.sources import Source
from opspack.tbe.ops import new_settings
from tests import emulator, graphs
from tests.optim.plain import advance, zero_state
from tests.optim.test_rules import RULES
from tests.tbe import plain

# Rows for a thread, a part of a warp, several warps and a block; then several blocks, and nothing.
SHAPES = [(), (5,), (4, 3), (2, 3, 2), (70, 13), (3, 200), (2, 2500), (700,), (0, 3)]


def draw(shapes, device="cpu", dtype=torch.float32):
    return [nn.Parameter(torch.randn(shape, device=device).to(dtype)) for shape in shapes]


def as_rows(tensor):
    return tensor.detach().double().reshape(len(tensor) if tensor.ndim else 1, -1)


def check(parameters, name, options, steps=3, absent=lambda number, step: False):
    """Steps them on random gradients, beside the formula."""
    optimizer = getattr(opspack.optim, name)(parameters, lr=0.05, **options)
    twins = {p: [as_rows(p).clone(), zero_state(name, as_rows(p), **options), 0] for p in parameters if p.numel()}
    for step in range(steps):
        for number, parameter in enumerate(parameters):
            parameter.grad = None if absent(number, step) else torch.randn_like(parameter)
        optimizer.step()
        for parameter, (w, state, t) in twins.items():
            if parameter.grad is not None:
                g = as_rows(parameter.grad).clamp(-(limit := options.get("max_gradient", torch.inf)), limit)
                twins[parameter] = [*advance(name, w, g, state, t + 1, 0.05, **options), t + 1]
    for parameter, (w, state, t) in twins.items():
        plain.assert_close(parameter.detach(), w.view(parameter.shape))
        assert optimizer.state[parameter]["step"] == t
        for key, value in state.items():
            torch.testing.assert_close(as_rows(optimizer.state[parameter][key]), value, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_they_follow_the_formula(backend, name, options):
    check(draw(SHAPES, backend), name, options)


def test_more_than_one_launch_holds_and_some_without_a_gradient(backend):
    parameters = draw([(1 + number % 7, 3) for number in range(130)], backend)
    check(parameters, "Adam", {"eps": 0.1, "max_gradient": 0.5}, absent=lambda number, step: number % 5 == step)


@given(st.lists(st.lists(st.integers(1, 40), max_size=3), min_size=1, max_size=6), st.sampled_from(RULES))
def test_any_shapes(shapes, rule):
    torch.manual_seed(0)
    check(draw(shapes), *rule, steps=2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_mixed_dtypes_are_within_one_rounding(backend, dtype):
    check(draw(SHAPES, backend, dtype) + draw([(3, 5)], backend), "RowwiseAdagrad", {"eps": 0.1}, steps=1)


def test_odd_memory(backend):
    flat = torch.randn(40, device=backend)
    tensors = flat[1:8], flat[9:33:2], torch.randn(2, 3, 4, 5, device=backend).to(memory_format=torch.channels_last)
    check([*map(nn.Parameter, tensors), *draw([(1, 70_000)], backend)], "RowwiseAdagrad", {"eps": 0.1})


def test_odd_gradients_and_shared_memory(backend):
    first, second, third = (nn.Parameter(torch.zeros(3, 3, device=backend)) for _ in range(3))
    twin, grad = nn.Parameter(third.detach()), torch.arange(9.0, device=backend).view(3, 3)
    first.grad, second.grad, third.grad, twin.grad = grad.t(), grad.to_sparse(), grad, grad
    opspack.optim.SGD([first, second, third, twin], lr=1).step()
    torch.testing.assert_close([first, second, third], [-grad.t(), -grad, -2 * grad])


def test_max_gradient_keeps_nan(backend):
    parameter = nn.Parameter(torch.zeros(3, device=backend))
    parameter.grad = torch.tensor([torch.nan, torch.inf, -9], device=backend)
    opspack.optim.SGD([parameter], lr=1, max_gradient=2).step()
    torch.testing.assert_close(parameter.cpu(), torch.tensor([torch.nan, -2, 2]), equal_nan=True)


def test_autograd_notices_the_step(device):
    parameters = draw([(2,)] * 3, device)
    loss = sum(parameter.square().sum() for parameter in parameters)
    loss.backward(retain_graph=True)
    opspack.optim.SGD(parameters).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_state_and_weights_may_move_between_steps():
    results = []
    for optimizers in opspack.optim, torch.optim:
        optimizer = optimizers.AdamW([parameter := nn.Parameter(torch.ones(300))], lr=0.1)
        for step in range(4):
            parameter.grad = parameter.detach().cos()
            optimizer.step()
            parameter.data = parameter.data.clone()
            if step == 0:
                optimizer.state[parameter]["exp_avg"].share_memory_()
            if step == 2:
                parameter, optimizer = copy.deepcopy((parameter, optimizer))
        results.append([parameter, optimizer.state[parameter]["exp_avg"]])
    torch.testing.assert_close(*results)


def test_a_stale_gradient_stops_the_whole_step():
    first, second = parameters = draw([(2,), (2,)])
    (first + second).sum().backward()
    before, second.data = first.detach().clone(), torch.zeros(3)
    with pytest.raises(ValueError, match=r"shape \[3\] on cpu has a gradient of shape \[2\]"):
        opspack.optim.SGD(parameters).step()
    assert torch.equal(first, before)


def test_two_launches_serve_48_parameters(monkeypatch):
    emulator.install(monkeypatch)
    launches = []
    monkeypatch.setattr(cuda, "load_kernel", lambda *_, **__: lambda *words: launches.append(words))
    for parameter in (parameters := draw([(5, 3), (5,)] * 48)):
        parameter.grad = torch.ones_like(parameter)
    opspack.optim.LAMB(parameters).step()
    assert len(launches) == 4


@pytest.mark.parametrize("combined", [False, True])
def test_a_captured_step_follows_the_scheduler(monkeypatch, device, combined):
    graphs.install(monkeypatch, device)
    theirs = copy.deepcopy(ours := draw(SHAPES, device))
    optimizer, stock = opspack.optim.AdamW(ours[: 4 if combined else None], 0.1), torch.optim.AdamW(theirs, 0.1)
    if combined:
        optimizer = opspack.optim.Combined(optimizer, opspack.optim.AdamW(ours[4:], 0.1))
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(own, 0.1, 10) for own in (optimizer, stock)]
    for first, second in zip(ours, theirs, strict=True):
        first.grad = second.grad = torch.zeros_like(first)
    with graphs.capture(device) as graph:
        optimizer.step()
    for _ in range(3):
        for parameter in ours:
            parameter.grad.normal_()
        graph.replay()
        stock.step()
        for scheduler in schedulers:
            scheduler.step()
    torch.testing.assert_close(ours, theirs)


def test_opcheck(device):
    weights, grads, sums = ([torch.rand(shape, device=device) for shape in [(3, 2), (4,)]] for _ in range(3))
    states = [own for total in sums for own in (torch.zeros(2, dtype=torch.int64, device=device), total)]
    settings = new_settings(torch.device(device)).fill_(0.5)
    torch.library.opcheck(dense.update_.definition, (weights, states, grads, settings, None, None, "Adagrad", 1.0))
    with pytest.raises(ValueError, match="2 of states for each of the 2 weights, got 2 and 3"):
        dense.update_(weights, states[1:], grads, settings, None, None, "Adagrad", 1.0)
    with pytest.raises(ValueError, match=r"weights\[0\] and its gradient must have one shape"):
        dense.update_(weights, states, grads[::-1], settings, None, None, "Adagrad", 1.0)
    with pytest.raises(ValueError, match=r"settings must be a contiguous torch.float64 tensor of shape \[8\]"):
        dense.update_(weights, states, grads, settings[1:], None, None, "Adagrad", 1.0)


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
@pytest.mark.parametrize(
    ("architecture", "dtype", "rule"),
    [(75, torch.bfloat16, "SGD"), (90, torch.float32, "Adam"), (120, torch.float16, "PartialRowwiseLAMB")],
)
def test_the_cuda_kernels_compile(architecture, dtype, rule):
    source = Source.of("optim/dense.cu", {"WEIGHT": dtype, "GRAD": dtype, "RULE": rule}, kernels._FIELDS)
    assert b"dense_update" in nvrtc.binary(source, architecture).read_bytes()
