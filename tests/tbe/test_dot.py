"""`dot` on both modules, against gathering the rows and multiplying, in float64."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import opspack
from opspack import EmbeddingDict, Table, TableBatchedEmbedding
from tests.tbe import plain

MIXED = [Table("user", 7, 4), Table("item", 30, 8), Table("tag", 5, 8), Table("word", 9, 12, trainable=False)]
KINDS = {
    "dict": lambda **options: EmbeddingDict(MIXED, {table.name: table.name for table in MIXED}, **options),
    "mean": lambda **options: TableBatchedEmbedding(MIXED, pooling="mean", **options),
    "unpooled": lambda **options: TableBatchedEmbedding(MIXED[1:3], pooling="none", **options),
}


def build(kind="dict", **options):
    module = KINDS[kind](**options)
    for table in module.tables:
        module.table(table.name).normal_()
    return module, module.table("item").to(module.weight.device, torch.float64).requires_grad_()


def draw(device, count=5, each=6):
    """Queries, a float64 twin of them, and ids, some of which are padding."""
    queries = torch.randn(count, 8, device=device)
    ids = torch.randint(-1, 30, (count, each), device=device)
    return queries.requires_grad_(), queries.detach().double().requires_grad_(), ids


def expected(table, queries, ids):
    return (table[ids] * queries[:, None]).sum(2) * (ids >= 0)


def gradient_of(module, name):
    layout = module._layout
    return layout.view(module.weight.grad.to_dense(), layout.number(name))


def check(module, table, function, count=5, each=6):
    """Of `function(queries, ids)`, which leaves all other tables without a gradient."""
    queries, twin, ids = draw(table.device, count, each)
    found, wanted = function(queries, ids), expected(table, twin, ids)
    module.zero_grad()
    table.grad = None
    found.sin().sum().backward(), wanted.sin().sum().backward()
    for pair in (found, wanted), (queries.grad, twin.grad), (gradient_of(module, "item"), table.grad):
        plain.assert_close(*pair, 10)
    assert not gradient_of(module, "tag").any()


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients(backend, kind):
    module, table = build(kind, device=backend)

    @given(st.integers(0, 40), st.integers(0, 9))
    def run(count, each):
        check(module, table, lambda queries, ids: module.dot("item", queries, ids), count, each)

    run()


def test_strided_arguments(device):
    module, table = build(device=device)
    check(module, table, lambda queries, ids: module.dot("item", queries.T.contiguous().T, ids.int().T.contiguous().T))


def test_no_tensor_has_a_row_for_each_id():
    module, (queries, _, ids) = build()[0], draw("cpu", 50, 100)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        module.dot("item", queries, ids).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 4 * ids.numel() <= largest < 4 * ids.numel() * queries.shape[1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 9}], ids=["device", "cached"])
def test_a_tied_table_trains_with_accumulation_scaling_and_clipping(device, kind, options):
    module, table = build(kind, device=device, **options)
    optimizer = opspack.optim.Adagrad(module.parameters(), lr=0.1, eps=0.1)
    stock, scaler = torch.optim.Adagrad([table], lr=0.1, eps=0.1), torch.amp.GradScaler(device, 4.0)
    for overflows in False, True, False:
        for count in 5, 3:
            ids = draw(device, count)[2]
            own = ids[:, 0].abs()
            loss = module.dot("item", module.lookup("item", own), ids).logsumexp(1).sum()
            scaler.scale(loss * torch.inf if overflows else loss).backward()
            expected(table, table[own], ids).logsumexp(1).sum().backward()
        scaler.unscale_(optimizer)
        for parameters in module.parameters(), [table]:
            nn.utils.clip_grad_norm_(parameters, 2.0)
        assert "lookups" in repr(module.weight.grad)
        scaler.step(optimizer), scaler.update(), overflows or stock.step(), optimizer.zero_grad(), stock.zero_grad()
    plain.assert_close(module.table("item").to(device), table, 10)


def test_the_gradient_keeps_its_own_queries(device):
    module, table = build(device=device)
    queries, twin, ids = draw(device)
    module.dot("item", queries, ids).sum().backward(), expected(table, twin, ids).sum().backward()
    queries.detach().zero_(), ids.zero_()
    plain.assert_close(gradient_of(module, "item"), table.grad, 10)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_tables(device, dtype):
    module, table = build(device=device, dtype=dtype)
    queries, twin, ids = draw(device)
    assert module.dot("item", queries.to(dtype), ids).dtype == dtype
    found, wanted = module.dot("item", queries, ids), expected(table, twin, ids)
    found.sum().backward(), wanted.sum().backward()
    plain.assert_close(found, wanted, 10), plain.assert_close(queries.grad, twin.grad, 10)
    torch.testing.assert_close(gradient_of(module, "item").to(dtype), table.grad.to(dtype))


def test_a_frozen_table_passes_the_queries_their_gradient():
    module, queries, ids = build()[0], torch.randn(3, 12, requires_grad=True), torch.randint(9, (3, 4))
    module.dot("word", queries, ids).sum().backward()
    torch.testing.assert_close(queries.grad, module.table("word")[ids].sum(1))
    assert module.weight.grad is None


class Head(nn.Module):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def forward(self, queries, ids):
        return self.embedding.dot("item", queries, ids)


@pytest.mark.parametrize("kind", ["dict", "mean"])
def test_one_compiled_graph_with_checkpointing(device, kind):
    module, table = build(kind, device=device)
    head = Head(module)
    compiled = torch.compile(lambda *given: checkpoint(head, *given, use_reentrant=False), fullgraph=True, dynamic=True)
    check(module, table, compiled, 13, 6)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(module, table, compiled, 21, 3)
    assert isinstance(module.weight.grad, opspack.RowGradient)


def test_opcheck(device):
    module, (queries, _, ids) = build(device=device)[0], draw(device)
    indices, offsets, _, suffix, _ = opspack.tbe.dot.bags(module._spec, "item", ids)
    weight = module.weight.detach().requires_grad_()
    torch.library.opcheck(torch.ops.opspack.tbe_dot, (weight, indices, offsets, queries, None, module._spec + suffix))


@pytest.mark.filterwarnings("ignore:.*torch.jit.", "error::torch.jit.TracerWarning")
def test_export_tracers_and_quantizing():
    module, table = build()
    head, first, (queries, twin, ids) = Head(module), draw("cpu")[::2], draw("cpu", 7, 3)
    rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(head, first, dynamic_shapes=[rows, {**rows, 1: torch.export.Dim.DYNAMIC}])
    for other in (
        program.module(),
        pickle.loads(pickle.dumps(torch.fx.symbolic_trace(head))),
        torch.jit.trace(head, first),
    ):
        plain.assert_close(other(queries, ids), expected(table, twin, ids), 10)
    served = opspack.QuantizedTableBatchedEmbedding.from_float(module, "int8")
    plain.assert_close(Head(served)(queries, ids), expected(served.matrix("item").double(), twin, ids), 10)


@pytest.mark.filterwarnings("ignore:.*into a dense tensor")
def test_a_second_derivative():
    module, table = build()
    queries, twin, ids = draw("cpu")
    for scores, own in (module.dot("item", queries, ids), queries), (expected(table, twin, ids), twin):
        torch.autograd.grad(scores.sin().sum(), own, create_graph=True)[0].square().sum().backward()
    plain.assert_close(queries.grad, twin.grad, 100), plain.assert_close(gradient_of(module, "item"), table.grad, 100)


@pytest.mark.parametrize("compiled", [False, True])
def test_max_gradient_is_refused(compiled):
    module = TableBatchedEmbedding([Table("item", 31, 8)])
    optimizer, (queries, _, ids) = opspack.optim.SGD(module.parameters(), lr=1, max_gradient=1.0), draw("cpu")
    head = torch.compile(Head(module), backend="aot_eager", fullgraph=True) if compiled else Head(module)
    with pytest.raises(NotImplementedError, match="use clip_grad_norm_"):
        head(queries, ids)
    with torch.no_grad():
        assert head(queries, ids).shape == ids.shape and optimizer.state


@pytest.mark.parametrize(
    ("name", "queries", "ids", "error", "message"),
    [
        ("items", torch.ones(2, 8), [[0], [1]], KeyError, "no table named 'items'"),
        ("item", torch.ones(2, 4), [[0], [1]], ValueError, r"queries of shape \[N, 8\].*got \[2, 4\] and \[2, 1\]"),
        ("item", torch.ones(3, 8), [[0], [1]], ValueError, r"got \[3, 8\] and \[2, 1\]"),
        ("item", torch.ones(2, 8), [0, 1], ValueError, "expand shared ids"),
        ("item", torch.ones(2, 8).double(), [[0], [1]], TypeError, "queries must be fp32, fp16 or bf16"),
        ("item", torch.ones(2, 8, device="meta"), [[0], [1]], ValueError, "queries is on meta"),
        ("item", torch.ones(2, 8), [[0.0], [1.0]], TypeError, "the ids of 'item' must be torch.int32 or torch.int64"),
        ("item", torch.ones(2, 8), [[0], [2**32]], IndexError, f"the id {2**32}, at flat position 1 of 'item'"),
    ],
)
def test_bad_arguments(name, queries, ids, error, message):
    with pytest.raises(error, match=message):
        build()[0].dot(name, queries, torch.tensor(ids))
