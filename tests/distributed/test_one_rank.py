"""One NCCL rank goes through every collective. Its mean is its own gradient, so it equals a model on its own."""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opspack
from opspack.distributed.ranks import Ranks, shape_of
from tests.distributed.models import Model, adagrad, batch, syncing, values


@pytest.fixture(
    params=["gloo", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("nccl", "cpu:gloo,cuda:nccl"))]
)
def device(request, monkeypatch):
    """gloo runs the same tests on a machine with no GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(request.param, store=dist.HashStore(), rank=0, world_size=1)
    yield "cpu" if request.param == "gloo" else "cuda"
    dist.destroy_process_group()


def train(model, device, wrapped=None, passes=3):
    torch.manual_seed(1)
    optimizer, scaler = adagrad(model.parameters()), torch.amp.GradScaler(device, init_scale=4.0)
    for step in range(3):
        for number in range(passes):
            with syncing(wrapped, wrapped is None or number > 0):
                scaler.scale((wrapped or model)(*batch(6 * (step != 1), device))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.filterwarnings("error:.*into a dense tensor")
@pytest.mark.parametrize(
    "options", [{}, {"dtype": torch.float16}, {"location": "host", "cache_rows": 8}], ids=["fp32", "fp16", "host"]
)
def test_one_rank_trains_as_a_model_alone(device, options):
    alone = copy.deepcopy(model := Model(count=2, device=device, **options))
    train(model, device, DistributedDataParallel(opspack.replicate(model)))
    train(alone, device)
    torch.testing.assert_close(values(model), values(alone), rtol=0, atol=0)


def test_tables_that_move_afterwards_and_are_outgrown(device):
    alone = copy.deepcopy(model := Model(shapes=[(7, 4), (20, 6)]))
    train(model, device, DistributedDataParallel(opspack.replicate(model).to(device)), passes=9)
    train(alone.to(device), device, passes=9)
    torch.testing.assert_close(values(model), values(alone))


def test_a_dense_gradient(device):
    module = opspack.replicate(Model(device=device).embs[0])
    module.weight.square().sum().backward()
    assert torch.equal(module.weight.grad, 2 * module.weight)


DTYPES = st.sampled_from([torch.int32, torch.float32, torch.float16, torch.bfloat16])


@given(st.lists(st.tuples(DTYPES, st.lists(st.integers(0, 9), max_size=2)), max_size=6))
def test_any_tensors_travel_in_one_buffer(device, drawn):
    tensors = [torch.randint(99, shape, device=device).to(dtype).t() for dtype, shape in [*drawn, (torch.int32, [1])]]
    (gathered,) = Ranks(None).gather(tensors, [list(map(shape_of, tensors))], tensors[0].device)
    torch.testing.assert_close(gathered, tensors, rtol=0, atol=0)
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in gathered)


on_nccl = pytest.mark.parametrize("device", [pytest.param("nccl", marks=pytest.mark.gpu)], indirect=True)


@on_nccl
def test_reduce_overhead(device):
    alone = copy.deepcopy(model := Model(device=device))
    compiled = torch.compile(opspack.replicate(model), mode="reduce-overhead", fullgraph=True)
    indices, offsets = batch(device=device)
    for own in DistributedDataParallel(compiled), alone:
        optimizer = adagrad(own.parameters())
        for step in range(4):
            own((indices + step) % 7, offsets).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(values(model), values(alone), rtol=1e-4, atol=1e-4)


@on_nccl
def test_a_capture_is_refused(device):
    module, own = opspack.replicate(Model(device=device).embs[0]), batch(device=device)
    optimizer, start = adagrad(module.parameters()), module.weight.detach().clone()
    for captured in lambda: module(*own).sum().backward(), optimizer.step:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            start.add_(0)  # torch warns of an empty graph.
            with pytest.raises(NotImplementedError, match="outside the graph"):
                captured()
        optimizer.zero_grad()
    assert torch.equal(module.weight, start)
    module(*own).sum().backward()
    optimizer.step()
    assert not torch.equal(module.weight, start)
