"""The habits of a PyTorch training loop: accumulation, scaling, clipping, schedulers, and updates in backward."""

import gc

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import opspack
from opspack.tbe import gradient
from tests.optim.plain import Twin
from tests.tbe import plain

SHAPES, ROWS = [(50, 8), (9, 4)], [50, 9]
OPTIONS = {"lr": 0.05, "eps": 0.1}


@pytest.fixture(autouse=True)
def _warn_again(monkeypatch):
    monkeypatch.setattr(gradient, "_warned", False)


pytestmark = pytest.mark.filterwarnings("error:.*into a dense tensor")


def start(device, **options):
    module = plain.build(SHAPES, device)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters(), **OPTIONS, **options)
    return module, optimizer, Twin(module, "RowwiseAdagrad", **OPTIONS)


def loss(model, *batch):
    return model(*batch).sin().sum()


@pytest.mark.parametrize("one_backward", [False, True], ids=["backward passes", "lookups"])
def test_accumulation(backend, one_backward):
    module, optimizer, twin = start(backend)
    batches = [plain.draw(ROWS, size, 5, backend) for size in (8, 0, 3, 11)]
    batches[2] += (torch.randn(len(batches[2][0]), device=backend),)
    for model in module, twin:
        losses = [loss(model, *batch) for batch in batches]
        for total in [sum(losses)] if one_backward else losses:
            total.backward()
    optimizer.step()
    twin.step()
    twin.check(optimizer)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, reentrant):
    module, optimizer, twin = start(device)
    first, second = plain.draw(ROWS, 8, 5, device), plain.draw(ROWS, 8, 5, device)
    x = torch.randn(8, 12, device=device, requires_grad=True)
    checkpoint(lambda x: (x * module(*first)).sin() * module(*second), x, use_reentrant=reentrant).sum().backward()
    ((x * twin(*first)).sin() * twin(*second)).sum().backward()
    optimizer.step()
    twin.step()
    twin.check(optimizer)


@pytest.mark.parametrize("order", [1, 2, torch.inf])
@pytest.mark.parametrize("foreach", [False, True])
def test_clipping(backend, order, foreach):
    module, optimizer, twin = start(backend)
    batches = [plain.draw(ROWS, 80, 9, backend) for _ in range(2)]
    scales = torch.randn(12, device=backend, requires_grad=True)
    norms = []
    for model, parameters in (module, [module.weight]), (twin, twin.tables):
        scales.grad = None
        for batch in batches:
            (model(*batch) * scales).sum().backward()
        norms.append(torch.nn.utils.clip_grad_norm_([*parameters, scales], 0.5, order, foreach=foreach))
    plain.assert_close(*norms)
    optimizer.step()
    twin.step()
    twin.check(optimizer)


@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_norm_of_wide_and_hot_rows(backend, order):
    module = plain.build([(3, 520), (2, 4)], backend)
    output = module(*plain.draw([3, 2], 40, 20, backend))
    output.backward(torch.randn_like(output))
    plain.assert_close(module.weight.grad.norm(order), module.weight.grad.to_dense().double().norm(order))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_loss_scaling_skips_an_overflow(device, dtype):
    module = plain.build(SHAPES, device, dtype=dtype, output_dtype=torch.float32)
    optimizer = opspack.optim.Adam(module.parameters(), **OPTIONS)
    twin, scaler = Twin(module, "Adam", **OPTIONS), torch.amp.GradScaler(device, init_scale=1024)
    batch, grad = plain.draw(ROWS, 8, 5, device), torch.randn(8, 12, device=device)
    for factor in torch.inf, 1:
        twin.check(optimizer)
        scaler.scale((module(*batch) * grad).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    twin(*batch).backward(grad.double())
    twin.step()
    twin.check(optimizer)
    assert scaler.get_scale() == 512 and optimizer.state[module.weight]["step"] == 1


def test_scaling_leaves_a_shared_output_gradient_alone(device):
    module, _, _ = start(device)
    grad = torch.ones(8, 12, device=device)
    module(*plain.draw(ROWS, 8, 5, device)).backward(grad)
    before = module.weight.grad.to_dense()
    module.weight.grad.mul_(3).div_(6)
    assert (grad == 1).all()
    torch.testing.assert_close(module.weight.grad.to_dense(), before / 2)


@pytest.mark.parametrize("in_backward", [False, True])
def test_scheduler(device, in_backward):
    module, optimizer, twin = start(device, in_backward=in_backward)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        batch = plain.draw(ROWS, 8, 5, device)
        loss(module, *batch).backward()
        loss(twin, *batch).backward()
        assert (module.weight.grad is None) == in_backward
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        twin.step()
        twin.options["lr"] /= 2
    twin.check(optimizer)


@pytest.mark.parametrize("foreach", [False, True])
def test_zeroing_in_place(device, foreach):
    module, optimizer, twin = start(device)
    optimizer.defaults["foreach"] = foreach
    loss(module, *plain.draw(ROWS, 8, 5, device)).backward()
    optimizer.zero_grad(set_to_none=False)
    assert not module.weight.grad.to_dense().any()
    batch = plain.draw(ROWS, 8, 5, device)
    for model, stepper in (module, optimizer), (twin, twin):
        loss(model, *batch).backward()
        stepper.step()
    twin.check(optimizer)


def test_buffers_may_be_reused_before_the_step(device):
    module, optimizer, twin = start(device)
    indices, offsets = plain.draw(ROWS, 8, 5, device)
    batch = indices, offsets, torch.randn(len(indices), device=device)
    loss(twin, *batch).backward()
    loss(module, *batch).backward()
    for buffer in batch:
        buffer.zero_()
    optimizer.step()
    twin.step()
    twin.check(optimizer)


def test_the_output_gradient_may_be_overwritten_before_the_step(device):
    module, optimizer, twin = start(device)
    batch, grad = plain.draw(ROWS, 8, 5, device), torch.ones(8, 12, device=device)
    module(*batch).backward(grad)
    twin(*batch).backward(grad.double())
    grad.zero_()
    optimizer.step()
    twin.step()
    twin.check(optimizer)


def test_gradient_of_the_weights_alone_changes_no_table(device):
    module, optimizer, twin = start(device, in_backward=True)
    indices, offsets = plain.draw(ROWS, 8, 5, device)
    weights = torch.randn(len(indices), device=device, requires_grad=True)
    (actual,), (expected,) = (torch.autograd.grad(loss(m, indices, offsets, weights), weights) for m in (module, twin))
    plain.assert_close(actual, expected, 8)
    twin.check(optimizer)


def test_in_backward_takes_two_lookups_and_the_old_rows(device):
    module, optimizer, twin = start(device, in_backward=True)
    indices, offsets = plain.draw(ROWS, 8, 5, device)
    grads = []
    for model in module, twin:
        weights = torch.ones(len(indices), device=device, requires_grad=True)
        (loss(model, indices, offsets, weights) + loss(model, indices, offsets)).backward()
        grads.append(weights.grad)
    twin.step()
    twin.check(optimizer)
    plain.assert_close(*grads, 8)


def test_in_backward_refuses_a_grad_scaler(device):
    module, optimizer, _ = start(device, in_backward=True)
    scaler = torch.amp.GradScaler(device)
    scaler.scale(loss(module, *plain.draw(ROWS, 8, 5, device))).backward()
    with pytest.raises(RuntimeError, match="use in_backward=False with a GradScaler"):
        scaler.step(optimizer)


def test_in_backward_ends_with_its_optimizer():
    module, optimizer, twin = start("cpu", in_backward=True)
    del optimizer
    gc.collect()
    with pytest.raises(RuntimeError, match="was deleted"):
        loss(module, *plain.draw(ROWS, 8, 5)).backward()
    opspack.optim.SGD(module.parameters())
    loss(module, *plain.draw(ROWS, 8, 5)).backward()
    twin.check()


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_in_backward_refuses_ddp(process_group):
    module, optimizer, twin = start("cpu", in_backward=True)
    with pytest.raises(RuntimeError, match="keep the TableBatchedEmbedding out of DDP"):
        torch.nn.parallel.DistributedDataParallel(module)(*plain.draw(ROWS, 8, 5))
    twin.check(optimizer)


def test_ddp_is_right_but_dense(process_group):
    module, optimizer, twin = start("cpu")
    model = torch.nn.parallel.DistributedDataParallel(module)
    with pytest.warns(RuntimeWarning, match="into a dense tensor"):
        for _ in range(2):
            batch = plain.draw(ROWS, 8, 5)
            loss(model, *batch).backward()
            loss(twin, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            twin.step()
    twin.check(optimizer)


def test_stock_optimizer_and_regulariser_are_right_but_dense(device):
    module = plain.build(SHAPES, device)
    tables, batch = plain.tables_of(module), plain.draw(ROWS, 8, 5, device)
    with pytest.warns(RuntimeWarning, match="into a dense tensor") as caught:
        (loss(module, *batch) + module.weight.square().sum()).backward()
        torch.optim.SGD(module.parameters(), lr=0.1, momentum=0.9).step()
    assert len(caught) == 1
    (plain.lookup(tables, *batch).sin().sum() + sum(table.square().sum() for table in tables)).backward()
    for number, table in enumerate(tables):
        plain.assert_close(module.table(f"t{number}"), table - 0.1 * table.grad)


def test_step_hooks_and_the_profiler_see_the_step():
    module, optimizer, twin = start("cpu")
    batch, seen = plain.draw(ROWS, 8, 5), []
    with optimizer.register_step_post_hook(lambda *arguments: seen.append(arguments[0])):
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step(lambda: loss(module, *batch).backward())
    assert seen == [optimizer]
    names = {event.name for event in profile.events()}
    assert {"Optimizer.step#RowwiseAdagrad.step", "opspack::tbe_lookup", "opspack::tbe_update_"} <= names
    loss(twin, *batch).backward()
    twin.step()
    twin.check(optimizer)


def test_a_tensor_rate_may_change_in_place(device):
    module, rate = plain.build(SHAPES, device), torch.tensor(0.1, device=device)
    optimizer, twin = opspack.optim.SGD(module.parameters(), lr=rate), Twin(module, "SGD", lr=0.5)
    batch = plain.draw(ROWS, 8, 5, device)
    rate.fill_(0.5)
    for model, stepper in (module, optimizer), (twin, twin):
        loss(model, *batch).backward()
        stepper.step()
    twin.check()


def test_loss_scaling_sees_the_summed_gradient(device):
    module, optimizer, twin = start(device)
    indices, offsets = torch.zeros(4, dtype=torch.int64, device=device), torch.tensor([0, 4, 4], device=device)
    for scale, weight in (1.0, torch.inf), (2.0**127, 1.0):
        scaler = torch.amp.GradScaler(device, init_scale=scale)
        scaler.scale(module(indices, offsets, torch.full((4,), weight, device=device)).sum()).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
    twin.check(optimizer)


def test_assignments_by_hand_take_effect(device):
    module, optimizer, twin = start(device)
    batch = plain.draw(ROWS, 8, 5, device)
    optimizer.param_groups[0] = {**optimizer.param_groups[0], "lr": 0.3}
    twin.options["lr"] = 0.3
    for table, state in enumerate(twin.states):
        optimizer.state[module.weight][f"tables.t{table}.sum"] = state["sum"].fill_(2)[:, 0]
    loss(module, *batch).backward()
    module.weight.grad.data = module.weight.grad.data * 0.5
    (loss(twin, *batch) * 0.5).backward()
    optimizer.step()
    twin.step()
    twin.check(optimizer)
