"""Whatever a program does with `.grad`, it gets what a dense gradient gives, or an error that says what to do."""

import copy
import functools
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn

import opspack
from opspack.tbe import ownership
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer
from tests.tbe import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*into a dense tensor")


def pair(device, rule="SGD", scaled=False, head="alone"):
    """Trainers with opspack's tables and with a plain parameter, after one backward."""
    ours = Trainer.of_opspack(device, "device", rule, scaled)
    sides = ours, Trainer.plain(ours, rule, scaled)
    for side in sides:
        side.backward(HEADS[head], side.batch(0))
    return sides


def assert_same_gradient(ours, dense):
    torch.testing.assert_close(ours.grad.to_dense().cpu(), dense.grad)


@pytest.mark.parametrize("head", ["broadcast", "slice", "cat", "two lookups"])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "inductor"])
def test_an_output_gradient_that_a_dense_parameter_shares(device, head, compiles):
    ours = Trainer.of_opspack(device, "device", "SGD", True)
    dense = Trainer.plain(ours, "SGD", True)
    for side, run in (ours, torch.compile(HEADS[head]) if compiles else HEADS[head]), (dense, HEADS[head]):
        for seed in range(2):
            side.backward(run, side.batch(seed))
        side.step(clip=True)
    programs.assert_same(ours, dense)


@pytest.mark.parametrize("profiles", [False, True])
def test_an_output_gradient_that_nothing_shares_is_not_copied(device, profiles):
    module, addresses = plain.build([(9, 4)], device), []
    with torch.profiler.profile() if profiles else torch.enable_grad():
        output = module(*plain.draw([9], 5, 3, device))
        output.register_hook(lambda grad: addresses.append(grad.data_ptr()))
        output.sin().sum().backward()
    assert [module.weight.grad._contents.read().parts[0].output_grad.data_ptr()] == addresses


@pytest.mark.parametrize("register", ["register_prehook", "register_hook"])
def test_an_output_gradient_that_a_hook_of_the_node_keeps(device, register):
    module, kept = plain.build([(2, 1)], device), []
    output = module(torch.tensor([1], device=device), torch.tensor([0, 1], device=device))
    getattr(output.grad_fn, register)(lambda *gradients: kept.extend(gradients[-1]))
    (output * 3).sum().backward()
    kept[0].zero_()
    assert module.weight.grad.tolist()[:2] == [0, 3]


@pytest.mark.parametrize(("batch", "copied"), [(1, True), (2, False)])
def test_only_a_small_output_gradient_is_copied_though_nothing_shares_it(device, monkeypatch, batch, copied):
    monkeypatch.setattr(ownership, "WATCHED_BYTES", (8, 8))
    module, addresses = plain.build([(2, 1)], device), []
    output = module(torch.ones(batch, device=device).long(), torch.arange(batch + 1, device=device))
    output.register_hook(lambda grad: addresses.append(grad.data_ptr()))
    (output * 3).sum().backward()
    assert (module.weight.grad._contents.read().parts[0].output_grad.data_ptr() not in addresses) == copied
    assert module.weight.grad.tolist()[:2] == [0, 3 * batch]


def test_batched_output_gradients_are_refused():
    module = plain.build([(2, 1)])
    output = module(torch.tensor([1]), torch.tensor([0, 1]))
    with pytest.raises(NotImplementedError, match="leave out is_grads_batched=True"):
        torch.autograd.grad(output, module.weight, torch.ones(3, 1, 1), is_grads_batched=True)


def test_the_count_of_a_storages_users_means_what_it_did():
    alone = torch.zeros(3)
    assert ownership.is_alone(alone)
    view = alone[1:]
    assert not ownership.is_alone(alone) and not ownership.is_alone(view)
    assert not ownership.is_alone(torch.from_numpy(torch.zeros(3).numpy()))


WRITES = {
    "all_reduce": lambda grad: dist.all_reduce(grad, dist.ReduceOp.SUM),
    "a view": lambda grad: grad.view(2, -1).mul_(2),
    "unsafe_split": lambda grad: grad.unsafe_split(8)[0].fill_(3),
    "out=": lambda grad: torch.add(grad, 1, out=grad),
    "foreach": lambda grad: torch._foreach_add_([grad], 1),
    "an index": lambda grad: grad.__setitem__(slice(3, 9), 5),
    "numpy": lambda grad: grad.numpy().__imul__(3),
    "dlpack": lambda grad: torch.from_dlpack(grad).mul_(3),
    "set_": lambda grad: torch.empty(0).set_(grad).mul_(3),
    "share_memory_": lambda grad: grad.mul_(2 + grad.is_shared()).share_memory_().mul_(2 + grad.is_shared()),
    "storage": lambda grad: grad.storage().fill_(2),
    "itself": lambda grad: grad.add_(grad, alpha=2),
    "data": lambda grad: setattr(grad, "data", torch.ones(grad.shape)),
    "a vector of one": lambda grad: grad.mul_(torch.tensor([3.0])),
}


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:TypedStorage")
@pytest.mark.parametrize("write", WRITES)
def test_writes_last(write, process_group):
    sides = pair("cpu")
    for side in sides:
        WRITES[write](side.grad)
        side.backward(HEADS["alone"], side.batch(1))
    assert_same_gradient(*sides)


READS = {
    "numpy": lambda grad: grad.cpu().numpy().tolist(),
    "tolist": lambda grad: grad.tolist(),
    "deepcopy": lambda grad: copy.deepcopy(grad).mul_(2).tolist(),
    "a matrix of one": lambda grad: (grad * torch.full((1, 1), 3.0, device=grad.device)).tolist(),
    "square": lambda grad: (grad * grad).tolist(),
    "negative": lambda grad: (-grad).tolist(),
    "by zero": lambda grad: (grad / 0).isnan().float().tolist(),
    "double": lambda grad: grad.double().tolist(),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", READS)
def test_reads(device, read, inference):
    sides = pair(device)
    with torch.inference_mode(inference):
        torch.testing.assert_close(*(READS[read](side.grad) for side in sides), rtol=1e-5, atol=1e-5)
    for side in sides:
        side.backward(HEADS["alone"], side.batch(1))
    assert_same_gradient(*sides)


def test_a_change_of_shape_in_place_is_refused():
    sides = pair("cpu")
    with pytest.raises(NotImplementedError, match=r"assign to \.grad"):
        sides[0].grad.unsqueeze_(0)
    assert_same_gradient(*sides)


def test_a_view_outlives_zeroing(device):
    sides = pair(device)
    for side in sides:
        view = side.grad[:]
        side.optimizer.zero_grad(set_to_none=False)
        side.backward(HEADS["alone"], side.batch(1))
        view.mul_(2)
    assert_same_gradient(*sides)


def test_zeroing_ends_a_dense_gradient_that_has_no_view(device):
    ours, _ = pair(device)
    ours.grad.clamp_(-1, 1)
    ours.optimizer.zero_grad(set_to_none=False)
    assert "0 lookups" in repr(ours.grad)


def test_clipping_and_stepping_in_inference_mode(device):
    sides = pair(device, "Adagrad", scaled=True)
    for side in sides:
        for seed in 1, 2:
            side.backward(HEADS["alone"], side.batch(seed))
            with torch.inference_mode():
                side.step(clip=True)
                side.optimizer.zero_grad(set_to_none=False)
    programs.assert_same(*sides)


@pytest.mark.filterwarnings("error:Dynamo")
def test_a_compiled_function_with_backward_and_clipping_inside(device):
    def train(side, batch):
        side.backward(HEADS["cat"], batch)
        nn.utils.clip_grad_norm_(side.model.parameters(), 1.5)
        side.model.tables.weight.grad.mul_(0.5)
        side.optimizer.step()
        side.optimizer.zero_grad()

    ours, dense = pair(device)
    for side, run in (ours, torch.compile(train, backend="aot_eager")), (dense, train):
        for seed in range(3):
            run(side, side.batch(seed))
    programs.assert_same(ours, dense)


def _bytes_of_tensors():
    gc.collect()
    return sum(o.untyped_storage().nbytes() for o in gc.get_objects() if type(o) is torch.Tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_that_is_never_stepped_stays_small(device, dtype):
    module = plain.build([(100, 16)], device, dtype=dtype)
    batch, before = plain.draw([50], 256, 4, device), _bytes_of_tensors()
    for _ in range(100):
        module(*batch).sum().backward()
    assert _bytes_of_tensors() - before < 2 * 4 * module.weight.numel()
    counts = 100.0 * torch.bincount(batch[0], minlength=100)[:, None].expand(100, 16)
    assert torch.equal(module.weight.grad.to_dense().view(100, 16), counts.to(dtype))


def test_long_accumulation_still_knows_its_rows_and_keeps_max_gradient(device):
    batch = torch.tensor([1, 2], device=device), torch.tensor([0, 1, 2], device=device)
    for options, expected in ({"weight_decay": 0.5}, [1, 0.5, -39.5]), ({"max_gradient": 1}, [1, 1, -9]):
        module = plain.build([(3, 1)], device)
        module.table("t0").fill_(1)
        optimizer = opspack.optim.SGD(module.parameters(), lr=1, **options)
        for _ in range(10):
            module(*batch).backward(torch.tensor([[0.0], [4.0]], device=device))
        optimizer.step()
        assert module.table("t0").flatten().tolist() == expected


@pytest.mark.parametrize("extra", [None, "a regulariser", "a hook"])
@pytest.mark.parametrize(
    "options",
    [{}, {"foreach": True}, {"fused": True}, {"weight_decay": 0.1, "maximize": True}, {"fused": True, "momentum": 0.5}],
    ids=str,
)
def test_stock_optimizers_on_fp16_tables(device, options, extra):
    stock = torch.optim.SGD if "momentum" in options else functools.partial(torch.optim.Adam, eps=0.01)
    if "momentum" in options and device == "cpu":
        pytest.skip("torch's fused SGD for the CPU leaves most fp16 elements unchanged")
    module = plain.build([(rows, programs.DIM) for rows in programs.ROWS], device, dtype=torch.float16)
    dense = programs.PlainTables(module)
    for model, own in (module, options), (dense, {"momentum": 0.5} if "momentum" in options else options):
        optimizer = stock(model.parameters(), lr=0.1, **own)
        if extra == "a hook":
            model.weight.register_hook(lambda grad: grad.clamp(-1, 1))
        for seed in range(2):
            loss = model(*(t.to(model.weight.device) for t in programs.draw_batch(seed))).sum()
            (loss + model.weight.square().sum() if extra == "a regulariser" else loss).backward()
            optimizer.step()
            optimizer.zero_grad()
    used = module._layout.split
    torch.testing.assert_close(used(module.weight.cpu()), used(dense.weight), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("compiles", [False, True])
def test_fp16_tables_beside_fp32_layers_under_ddp(process_group, compiles):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.tables, self.layer = plain.build([(9, 4)], dtype=torch.float16), nn.Linear(4, 1)

        def forward(self, *batch):
            return self.layer(self.tables(*batch).float()).sum()

    models, batch = [model := Mixed(), copy.deepcopy(model)], plain.draw([9], 4, 2)
    wrapped = nn.parallel.DistributedDataParallel(model)
    for run in torch.compile(wrapped, backend="aot_eager") if compiles else wrapped, models[1]:
        optimizer = opspack.optim.SGD(run.parameters(), lr=0.1, stochastic_rounding=False)
        for _ in range(3):
            run(*batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=2e-3, atol=2e-3)


def _rank(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    module = plain.build([(2, 1)])
    for asynchronous in False, True:
        module.zero_grad()
        module(torch.tensor([rank]), torch.tensor([0, 1])).sum().backward()
        if work := dist.all_reduce(module.weight.grad, async_op=asynchronous):
            work.wait()
        assert module.weight.grad.tolist()[:2] == [1, 1]

    torch.manual_seed(42 + rank)
    module = plain.build([(20, 8)], dtype=torch.bfloat16)
    model, optimizer = nn.parallel.DistributedDataParallel(module), opspack.optim.Adagrad(module.parameters())
    for _ in range(4):
        model(*plain.draw([20], 8, 3)).float().sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_gather(replicas := [torch.empty_like(module.weight) for _ in range(2)], module.weight.detach())
    assert torch.equal(*replicas)
    dist.destroy_process_group()


def test_two_ranks_sum_their_gradients_and_round_alike(tmp_path):
    torch.multiprocessing.spawn(_rank, (str(tmp_path / "store"),), nprocs=2)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_second_derivatives(backend, pooling):
    module = plain.build([(7, 4), (3, 4)], backend, pooling=pooling)
    indices, offsets = plain.draw([7, 3], 5, 3, backend)
    weights, tables = torch.randn(len(indices), device=backend, requires_grad=True), plain.tables_of(module)

    def summed_by_hand():
        bags = torch.repeat_interleave(offsets.diff())
        rows = torch.cat(tables)[indices + 7 * (bags >= 5)] * weights[:, None]
        rows = rows / offsets.diff()[bags, None] if pooling == "mean" else rows
        return rows.new_zeros(10, 4).index_add(0, bags, rows)

    results = []
    for output, leaves in (module(indices, offsets, weights), [module.weight]), (summed_by_hand(), tables):
        first = torch.autograd.grad(output.sin().sum(), [weights, *leaves], create_graph=True)
        results.append(torch.autograd.grad(sum(grad.square().sum() for grad in first), [weights, *leaves]))
    (of_weights, flat), expected = results
    for actual, wanted in zip([of_weights, *module._layout.split(flat.to_dense())], expected, strict=True):
        plain.assert_close(actual, wanted, 400)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacrev])
def test_func_transforms_are_refused(transform):
    module, batch = plain.build([(7, 4)]), plain.draw([7], 2, 3)
    with pytest.raises(NotImplementedError, match="use backward"):
        transform(lambda own: torch.func.functional_call(module, own, batch).sum())({"weight": module.weight.detach()})


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_a_slow_step_on_another_stream_than_the_forward(compiles):
    ours = Trainer.of_opspack("cuda", "device", "SGD", False)
    dense, side = Trainer.plain(ours, "SGD", False), torch.cuda.Stream()
    head = torch.compile(HEADS["alone"]) if compiles else HEADS["alone"]
    for seed in range(3):
        batch = ours.batch(seed)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            loss = ours.loss(head, batch)
        loss.backward()
        torch.cuda._sleep(100_000_000)
        ours.step()
        ours.optimizer.zero_grad()
        with torch.cuda.stream(side):
            [torch.zeros(64, device="cuda") for _ in range(64)]
        dense.backward(HEADS["alone"], dense.batch(seed))
        dense.step()
        dense.optimizer.zero_grad()
    programs.assert_same(ours, dense)
