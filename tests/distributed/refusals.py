"""Scenarios that are refused. An error that depends on the other rank is raised on both, which can then go on."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

import opspack
from tests.distributed.models import (
    Model,
    adagrad,
    assert_same_on_all_ranks,
    batch,
    replicated,
    steps,
    values,
)
from tests.distributed.scenarios import scenario, uneven
from tests.tbe import plain


@scenario()
def refuses_other_tables():
    with pytest.raises(ValueError, match=r"t0:5:4.*on rank 0.*t0:6:4.*on rank 1"):
        opspack.replicate(plain.build([(5 + dist.get_rank(), 4)]))


@scenario()
def refuses_a_skipped_backward():
    optimizer = adagrad((model := replicated()).parameters())
    with pytest.raises(RuntimeError, match=r"rank 0 .* backward\(\), but rank 1 is in step\(\)"):
        optimizer.step() if dist.get_rank() else model(*batch()).backward()
    model(*batch()).backward()
    optimizer.step()
    assert_same_on_all_ranks(values(model.embs))


@scenario()
def refuses_a_step_under_no_sync():
    wrapped = DistributedDataParallel(model := replicated())
    optimizer, start = adagrad(model.parameters()), [value.clone() for value in values(model)]
    with wrapped.no_sync():
        wrapped(*batch(), uses=[0] * dist.get_rank()).backward()
    with pytest.raises(RuntimeError, match=r"outside no_sync\(\)"):
        optimizer.step()
    assert all(map(torch.equal, start, values(model)))
    steps(uneven)(wrapped, optimizer)
    assert_same_on_all_ranks(values(model))


@scenario()
def refuses_two_models_out_of_order():
    with pytest.raises(RuntimeError, match="different replicated tables"):
        [replicated(), replicated()][dist.get_rank()](*batch()).backward()


@scenario()
def refuses_in_backward():
    model = replicated()
    optimizer, start = opspack.optim.SGD(model.parameters(), in_backward=True), model.embs[0].weight.detach().clone()
    for misuse in lambda: model(*batch()).backward(), lambda: opspack.replicate(model):
        with pytest.raises(NotImplementedError, match="in_backward=False"):
            misuse()
    assert torch.equal(start, optimizer.param_groups[0]["params"][0])


@scenario()
def refuses_compiled_autograd():
    loss = replicated()(*batch())
    compiling = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with compiling, pytest.raises(NotImplementedError, match="compiled autograd"):
        loss.backward()


@scenario()
def refuses_a_replaced_weight():
    module = replicated().embs[0]
    module.weight = nn.Parameter(module.weight.detach().clone())
    module(*batch()).sum().backward()
    with pytest.raises(RuntimeError, match="call replicate again"):
        adagrad(module.parameters()).step()
    opspack.replicate(module)(*batch()).sum().backward()
    adagrad(module.parameters()).step()
    assert_same_on_all_ranks(values(module))


@scenario()
def refuses_join_and_zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrapped = DistributedDataParallel(replicated())
    with pytest.raises(NotImplementedError, match="empty batches"), Join([wrapped]):
        wrapped(*batch())
    with pytest.raises(NotImplementedError, match="an optimizer of their own"):
        ZeroRedundancyOptimizer(wrapped.parameters(), torch.optim.SGD, lr=0.1).step()


@scenario()
def refuses_bad_models():
    for model, error, message in [
        (Model().parameters(), TypeError, "must be an nn.Module"),
        (nn.Embedding(3, 4), ValueError, "none of opspack's"),
        (DistributedDataParallel(Model()), ValueError, "before wrapping"),
        (Model(device="meta"), ValueError, r"embs\.0\.weight is on the meta device"),
    ]:
        with pytest.raises(error, match=message):
            opspack.replicate(model)
