"""What each of two ranks runs. A gradient that is made dense is an error, unless a scenario allows it."""

import copy
import gc
import io
import random
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import opspack
from opspack import Feature, Table
from opspack.distributed.ranks import Ranks
from tests.distributed.models import (
    Model,
    adagrad,
    assert_same_on_all_ranks,
    batch,
    compare,
    replicated,
    steps,
    syncing,
    values,
)
from tests.tbe import plain

SCENARIOS = {}
UNUSED = {"find_unused_parameters": True}


def scenario(*variants):
    def register(function):
        for variant in variants or [()]:
            arguments = variant if isinstance(variant, tuple) else (variant,)
            SCENARIOS["-".join([function.__name__, *map(str, arguments)])] = partial(function, *arguments)
        return function

    return register


def allow_dense():
    warnings.filterwarnings("ignore", ".*into a dense tensor")


def uneven(model, step):
    """Over three steps, the ranks have unequal batches, then one has none, then the other."""
    model(*batch([(3, 9), (0, 4), (6, 0)][step % 3][dist.get_rank()])).backward()


def lookups_in(model):
    return sum(len(part.lookups[0]) for part in model.embs[0].weight.grad._contents.read().parts)


@scenario("sum", "mean")
def unequal_and_empty_batches(pooling):
    compare(steps(uneven), pooling=pooling)


@scenario()
def every_batch_empty():
    compare(steps(lambda model, step: model(*batch(4 * (step % 2))).backward()))


@scenario()
def weights_on_one_rank():
    compare(steps(lambda model, step: model(*batch(weighted=dist.get_rank() == step % 2)).backward()))


@scenario("gradient_as_bucket_view", "static_graph")
def ddp_option(name):
    compare(steps(uneven), ddp={name: True})


@scenario()
def skipped_and_reordered_lookups():
    uses = [([0, 1], [1, 0]), ([], [0, 0, 1]), ([1], [0]), ([0], []), ([], [])]
    program = steps(lambda model, step: model(*batch(), uses=uses[step][dist.get_rank()]).backward(), len(uses))
    compare(program, count=2, ddp=UNUSED)


@scenario()
def a_skipped_lookup_needs_no_option_of_ddp():
    model = replicated(count=2)
    DistributedDataParallel(model)(*batch(), uses=[0] * dist.get_rank()).backward()
    assert model.embs[1].weight.grad is None
    assert_same_on_all_ranks([grad := model.embs[0].weight.grad.to_dense()])
    assert grad.any()


@scenario()
def accumulation_sends_each_lookup_once():
    model = replicated()
    wrapped, count = DistributedDataParallel(model), torch.zeros((), dtype=torch.int64)
    for _ in range(4):
        wrapped(*(own := batch())).backward()
        count += len(own[0])
        if dist.get_rank():
            model.embs[0].weight.grad.norm()  # This merges the parts.
    dist.all_reduce(count)
    assert lookups_in(model) == count
    adagrad(model.parameters()).step()
    assert_same_on_all_ranks(values(model))


@scenario()
def no_sync_with_unequal_passes():
    def backward(model, step):
        with model.no_sync():
            for _ in range(step * dist.get_rank()):
                model(*batch()).backward()
        model(*batch()).backward()

    compare(steps(backward))


@scenario("reduced", "clamped")
def lookups_outgrow_the_tables(kind):
    """Here on one rank alone, or on both because nothing zeroes the gradient."""

    def backward(model, step):
        for number in range(12 if step else 1 + 8 * dist.get_rank()):
            with syncing(model, step or number == 8 * dist.get_rank()):
                model(*batch()).backward()

    sgd = partial(opspack.optim.SGD, lr=0.01, max_gradient=1e6 if kind == "clamped" else None)
    compare(steps(backward, 2), shapes=[(7, 4), (20, 6)], optimizers=(sgd, partial(torch.optim.SGD, lr=0.01)))


@scenario()
def a_gradient_that_is_never_stepped_stays_bounded():
    model = replicated(shapes=[(7, 4), (20, 6)])
    for _ in range(30):
        model(*batch()).backward()
    assert sum(tensor.nbytes for tensor in model.embs[0].weight.grad._contents.read().tensors()) < 1000


@scenario(*range(8))
def random_program(seed):
    """The ranks agree only on when they synchronise and step."""
    allow_dense()

    def program(model, optimizer):
        common, own = random.Random(seed), random.Random(f"{seed} {dist.get_rank()}")
        for _ in range(4):
            for _ in range(common.randint(1, 3)):
                for syncs in [False] * own.choice([0, 0, 1, 2]) + [True]:
                    action = own.choice([torch.Tensor.zero_, torch.norm, lambda grad: grad.mul_(0.5), *[id] * 5])
                    for parameter in model.parameters():
                        if parameter.grad is not None:
                            action(parameter.grad)
                    with syncing(model, syncs):
                        uses = [0, *own.choices([0, 1], k=own.randint(0, 2)), 1]
                        model(*batch(own.choice([0, 1, 6]), weighted=own.random() < 0.3), uses=uses).backward()
            if common.random() < 0.5:
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            if common.random() < 0.8:
                optimizer.zero_grad(common.random() < 0.5)

    compare(program, count=2, shapes=[(300, 4), (20, 6)] if seed % 2 else [(9000, 4), (20, 6)], atol=1e-4)


@scenario()
def clipping():
    def backward(model, step):
        uneven(model, step)
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1

    compare(steps(backward))


@scenario(torch.float32, torch.float16)
def grad_scaler_skips_the_step_on_all_ranks(dtype):
    def program(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0)
        for step in range(3):
            indices, offsets, weights = batch(weighted=True)
            if (step, dist.get_rank()) == (1, 1):
                weights[0] = torch.inf  # The tanh hides this from the dense gradients.
            scaler.scale(model(indices, offsets, weights)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert scaler.get_scale() == 128

    compare(program, dtype=dtype, atol=2e-5 if dtype == torch.float32 else 5e-3)


@scenario(*((dtype, rule) for dtype in (torch.bfloat16, torch.float16) for rule in ("SGD", "Adam")))
def stochastic_rounding(dtype, rule):
    """One rank also loads a seed of its own, half-way."""
    model = replicated(dtype=dtype)
    wrapped, start = DistributedDataParallel(model), model.embs[0].weight.detach().clone()
    optimizer = getattr(opspack.optim, rule)(model.parameters(), lr=1e-3)
    saved = copy.deepcopy(optimizer.state_dict())
    for _ in range(2):
        steps(uneven)(wrapped, optimizer)
        assert_same_on_all_ranks(values(model))
        optimizer.load_state_dict(saved)
    assert not torch.equal(start, model.embs[0].weight)


@scenario("inside", "outside")
def compiled(where):
    def wrap(model):
        if where == "inside":
            return DistributedDataParallel(torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True))
        return torch.compile(DistributedDataParallel(model), backend="aot_eager", dynamic=True)

    def backward(model, step):
        for syncs in False, True:
            with syncing(model, syncs):
                model(*batch(4 + step + 3 * dist.get_rank())).backward()

    compare(steps(backward), wrap=wrap)


@scenario()
def backward_and_step_inside_a_compiled_function():
    def program(model, optimizer):
        def step(*own):
            model(*own).backward()
            optimizer.step()
            optimizer.zero_grad()

        step = torch.compile(step, backend="eager") if isinstance(optimizer, opspack.optim.Adagrad) else step
        for _ in range(2):
            step(*batch())

    compare(program)


@scenario()
def graphed_on_the_cpu():
    def program(model, optimizer):
        def step(jagged):
            model(*jagged).backward()
            optimizer.step()
            optimizer.zero_grad()

        step = opspack.graphed(step, [optimizer]) if isinstance(optimizer, opspack.optim.Adagrad) else step
        for number in range(3):
            step(opspack.Jagged(*batch(2 + number + 5 * dist.get_rank())))

    compare(program)


@scenario(True, False)
def checkpointed(reentrant):
    class Checkpointed(Model):
        def look_up(self, number, indices, offsets, weights):
            def run(one):
                return one * self.embs[number](indices, offsets)

            return checkpoint(run, torch.ones(1, requires_grad=True), use_reentrant=reentrant)

    compare(steps(uneven), kind=Checkpointed, count=2)
    wrapped = DistributedDataParallel(model := replicated(kind=Checkpointed))
    wrapped(*batch(), uses=[0] * (1 + dist.get_rank())).backward()
    assert_same_on_all_ranks([model.embs[0].weight.grad.to_dense()])


@scenario()
def only_tables():
    torch.manual_seed(dist.get_rank())
    module = opspack.replicate(plain.build([(7, 4), (20, 4)], pooling="none"))
    with pytest.raises(ValueError, match="without DistributedDataParallel"):
        DistributedDataParallel(module)
    tables, own = plain.tables_of(module), batch(3 + dist.get_rank())
    module(*own).square().sum().backward()
    plain.lookup(tables, *own, pooling="none").square().sum().backward()
    opspack.optim.SGD(module.parameters(), lr=0.1).step()
    assert_same_on_all_ranks(values(module))
    for actual, table in zip(values(module), tables, strict=True):
        dist.all_reduce(table.grad)
        plain.assert_close(actual, table - 0.1 * table.grad / 2)


@scenario()
def features_by_name_with_a_frozen_table_and_a_tied_head():
    rank = dist.get_rank()
    torch.manual_seed(rank)
    tables = [Table("user", 3000, 8), Table("fixed", 9, 4, trainable=False), Table("item", 11, 4, lr_scale=0.5)]
    features = {"user": "user", "fixed": "fixed", "seen": Feature("item", pooling="mean", padding_idx=0)}
    emb = opspack.replicate(opspack.EmbeddingDict(tables, features))
    user, fixed, item = twins = [emb.table(table.name).clone().requires_grad_() for table in tables]
    users, seen = torch.randint(9, (3 + rank,)), torch.randint(11, (3 + rank, 3))
    if rank:
        outputs = [*emb({"user": users, "fixed": users}).values(), emb.lookup("item", seen) @ emb.matrix("item").T]
        expected = [user[users], fixed[users], item[seen] @ item.T]
    else:
        outputs = [*emb({"user": users, "seen": seen}).values()]
        expected = [user[users], F.embedding_bag(seen, item, mode="mean", padding_idx=0)]
    for own in outputs, expected:
        sum(output.square().sum() for output in own).backward()
    opspack.optim.SGD(emb.parameters(), lr=0.1).step()
    assert_same_on_all_ranks([emb.weight.detach()])
    for table, twin, rate in zip(tables, twins, (0.1, 0, 0.05), strict=True):
        dist.all_reduce(grad := torch.zeros_like(twin) if twin.grad is None else twin.grad)
        torch.testing.assert_close(emb.table(table.name), twin - rate * grad / 2)


@scenario()
def a_whole_model_in_bf16_with_combined_optimizers():
    class Rounded(Model):
        def look_up(self, number, *batch):
            return self.embs[number](*batch)

    model = replicated(Rounded, count=2).bfloat16()
    ours = opspack.optim.Adam([*model.embs.parameters(), model.head.weight], lr=1e-3)
    steps(uneven)(DistributedDataParallel(model), opspack.optim.Combined(ours, torch.optim.SGD([model.head.bias])))
    assert_same_on_all_ranks(values(model))


@scenario(None, 4)
def host_tables(cache_rows):
    compare(steps(uneven), location="host", cache_rows=cache_rows)


@scenario("SGD", "Adam")
def stock_optimizer(name):
    allow_dense()
    make = partial(getattr(torch.optim, name), lr=0.05, **({"momentum": 0.9} if name == "SGD" else {"eps": 0.01}))
    compare(steps(uneven), optimizers=(make, make))


@scenario()
def closure():
    def program(model, optimizer):
        for step in range(2):
            with model.no_sync():
                uneven(model, step)
            last = partial(uneven, model, step)
            optimizer.step(last) if step else optimizer.step(closure=last)
            optimizer.zero_grad()

    compare(program)


@scenario()
def a_regulariser_on_some_ranks():
    allow_dense()

    def backward(model, step):
        loss = model(*batch())
        if step >= dist.get_rank():
            loss = loss + sum(own.square().sum() for own in model.module.embs.parameters()) / 100
        loss.backward()

    compare(steps(backward))


@scenario()
def one_rank_logs_its_gradient():
    allow_dense()
    model = replicated(dtype=torch.float16)

    def backward(wrapped, step):
        uneven(wrapped, step)
        if dist.get_rank() == step:
            model.embs[0].weight.grad.numpy()

    steps(backward)(DistributedDataParallel(model), adagrad(model.parameters()))
    assert_same_on_all_ranks(values(model))


@scenario()
def one_rank_evaluates_and_differentiates_alone():
    def backward(model, step):
        if dist.get_rank() == 0:
            with torch.no_grad():
                model(*batch())
            torch.autograd.grad(model.module(*batch()), list(model.parameters()))
        uneven(model, step)

    compare(steps(backward))


@scenario()
def a_failed_backward_leaves_no_trace():
    class Fails(torch.autograd.Function):
        forward = staticmethod(lambda ctx, tensor: tensor.clone())

        @staticmethod
        def backward(ctx, gradient):
            raise MemoryError

    model = replicated()
    indices, offsets, weights = batch(weighted=True)
    with pytest.raises(MemoryError):
        model(indices, offsets, Fails.apply(weights.requires_grad_())).backward()
    model.zero_grad()
    model(*batch()).backward()
    assert_same_on_all_ranks([model.embs[0].weight.grad.to_dense()])


@scenario()
def a_submodule_shared_frozen_and_replicated_twice():
    torch.manual_seed(dist.get_rank())
    model = Model(count=3)
    model.embs[2].weight = model.embs[0].weight
    model.embs.requires_grad_(False)
    opspack.replicate(model.embs)
    opspack.replicate(model.embs[1])
    model.requires_grad_()
    start = [value.clone() for value in values(model.embs)]
    steps(uneven)(DistributedDataParallel(model), adagrad(model.parameters()))
    assert_same_on_all_ranks(values(model))
    assert not any(map(torch.equal, start, values(model.embs)))


@scenario()
def a_group_of_each_rank():
    groups = [dist.new_group([rank]) for rank in range(2)]
    torch.manual_seed(dist.get_rank())
    alone = copy.deepcopy(model := Model())
    with pytest.raises(ValueError, match="does not include this rank"):
        opspack.replicate(model, groups[1 - dist.get_rank()])
    opspack.replicate(model, group := groups[dist.get_rank()])
    with pytest.raises(ValueError, match="pass its process_group"):
        DistributedDataParallel(model)
    for own in DistributedDataParallel(model, process_group=group), alone:
        torch.manual_seed(1)
        steps(uneven)(own, adagrad(own.parameters()))
    assert all(map(torch.equal, values(model), values(alone)))


@scenario()
def copies_are_on_their_own():
    wrapped = DistributedDataParallel(model := replicated())
    steps(uneven)(wrapped, adagrad(model.parameters()))
    torch.save(wrapped, saved := io.BytesIO())
    for other in copy.deepcopy(wrapped), torch.load(io.BytesIO(saved.getvalue()), weights_only=False):
        with pytest.raises(RuntimeError, match="copied or replaced"):
            other(*batch())
        with torch.no_grad():
            other(*batch())
        opspack.replicate(other.module)
        steps(uneven)(other, adagrad(other.parameters()))
        assert_same_on_all_ranks(values(other))
    if dist.get_rank():
        steps(uneven)(other := copy.deepcopy(model), adagrad(other.parameters()))
    assert model.state_dict().keys() == Model().state_dict().keys()


@scenario()
def nothing_keeps_the_tables_alive():
    wrapped = DistributedDataParallel(replicated())
    steps(uneven)(wrapped, adagrad(wrapped.parameters()))
    weight = weakref.ref(wrapped.module.embs[0].weight)
    del wrapped
    gc.collect()
    assert weight() is None


@scenario()
def notes_of_any_length():
    notes = ["größe", list(range(2000))]
    assert Ranks(None).tell(notes[dist.get_rank()], torch.device("cpu")) == notes
