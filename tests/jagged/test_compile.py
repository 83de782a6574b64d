"""The ops' registrations, `torch.compile`, export, autocast and CUDA graphs."""

import re

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import opspack
from opspack import jagged
from tests.jagged import plain
from tests.jagged.cases import OPS, Batch, assert_matches, compare, each_op, is_float, moved, tensors

# Sizes that are equal when a graph is traced are taken to be equal always, so these have none.
SMALL, LARGE = Batch((3, 0, 17, 1, 0, 10), width=8), Batch((20, 1, 0, 9, 4, 0, 0, 30, 2, 1), max_length=7, width=8)
HINTED = ["unpad", "index_select", "slice", "masked_select", "split"]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "opspack":
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def opcheck_calls(function, *arguments):
    """Checks each op that `function` reaches, forward and backward."""
    with Recorder() as recorder:
        results = [result for result in tensors(function(*arguments)) if result.requires_grad]
        torch.autograd.backward(results, [torch.randn_like(result) for result in results])
    assert recorder.calls
    for op, args in dict(recorder.calls).items():
        torch.library.opcheck(op, moved(args, arguments[0].device))


@pytest.mark.parametrize(
    "name", [name for name in OPS if name not in ("unpad", "add", "add_jagged", "sum", "jagged_bmm", "split")]
)
def test_opcheck(device, name):
    """The names left out reach no op that the others do not."""
    opcheck_calls(OPS[name].function, *moved(OPS[name].arguments(SMALL), device))


def test_opcheck_of_the_integer_ops(device):
    offsets = SMALL.offsets().to(device)
    opcheck_calls(jagged.asynchronous_complete_cumsum, offsets)
    opcheck_calls(jagged.offsets_range, offsets, 40)
    opcheck_calls(torch.ops.opspack.jagged_checked_offsets, offsets, 40, "offsets", "the limit")
    torch.library.opcheck(torch.ops.opspack.jagged_slots, ([offsets], [5], 40, "the limit"))


@each_op
def test_one_graph_for_all_sizes(device, name):
    op = OPS[name]
    compiled = torch.compile(op.function, fullgraph=True, dynamic=True, backend="aot_eager")
    for batch, stance in [(SMALL, "default"), (LARGE, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            compare(compiled, op.plain, moved(op.arguments(batch), device), op.copies)


@pytest.mark.parametrize("name", HINTED)
def test_without_a_hint_the_size_is_unbacked(device, name):
    op = OPS[name]
    compiled = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    for lengths, stance in [((3, 0, 7, 6), "default"), ((0, 0, 0, 16), "fail_on_recompile")]:
        *arguments, total = moved(op.arguments(Batch(lengths)), device)
        with torch.compiler.set_stance(stance if name != "split" else "default"):
            compare(compiled, lambda *args, total=total: op.plain(*args, total), arguments, op.copies)


@pytest.mark.parametrize("name", ["add", "mul", "index_select"])
@pytest.mark.parametrize("lengths", [(), (0, 0)], ids=str)
def test_compiled_empty_batch(device, name, lengths):
    op = OPS[name]
    compiled = torch.compile(op.function, fullgraph=True, backend="aot_eager")
    compare(compiled, op.plain, moved(op.arguments(Batch(lengths)), device))


def model(x, lengths, dense, matrices, indices):
    """Most of the ops, one after another, with a size that depends on the data."""
    offsets, length = jagged.asynchronous_complete_cumsum(lengths), dense.shape[1]
    x = jagged.jagged_dense_elementwise_mul(x.sin(), offsets, dense)
    x = jagged.jagged_dense_bmm(jagged.jagged_softmax(x, offsets), offsets, matrices, length)
    picked, picked_lengths = jagged.jagged_index_select(x, lengths, indices)
    pooled = jagged.jagged_reduce(picked.cos(), jagged.asynchronous_complete_cumsum(picked_lengths), "mean")
    return pooled, jagged.dense_to_jagged(jagged.jagged_dense_elementwise_add(x, offsets, dense).tanh(), offsets)


def plain_model(x, lengths, dense, matrices, indices):
    offsets, length = plain.offsets_of(lengths), dense.shape[1]
    x = plain.dense_bmm(plain.softmax(plain.mul(x.sin(), offsets, dense), offsets), offsets, matrices, length)
    picked, picked_lengths = plain.index_select(x, lengths, indices)
    pooled = plain.reduce(picked.cos(), plain.offsets_of(picked_lengths), "mean")
    return pooled, plain.unpad(plain.add(x, offsets, dense).tanh(), [offsets], len(x))


def model_arguments(batch, device):
    matrices, indices = batch.random(batch.size, batch.width, batch.width), torch.randint(batch.size, (batch.size - 2,))
    return moved([*batch.packed(), batch.dense(), matrices, indices], device)


def test_inductor_with_dynamic_shapes(device):
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for batch, stance in [(SMALL, "default"), (LARGE, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            compare(compiled, plain_model, model_arguments(batch, device))
    nothing = model_arguments(LARGE, device)
    nothing[-1].fill_(2)  # An empty segment, so the size that depends on the data is 0.
    compare(compiled, plain_model, nothing)


def test_export(device):
    class Model(torch.nn.Module):
        forward = staticmethod(model)

    auto = torch.export.Dim.AUTO
    shapes = [{0: auto}, {0: auto}, {0: auto, 1: auto}, {0: auto}, {0: auto}]
    program = torch.export.export(Model(), tuple(model_arguments(SMALL, device)), dynamic_shapes=shapes)
    program = program.run_decompositions()
    assert "opspack.jagged_pad" in str(program.graph)
    compare(program.module(), plain_model, model_arguments(LARGE, device))


def padded_chain(x, offsets, dense):
    return (jagged.jagged_to_padded_dense(x.sin(), offsets, dense.shape[1], 0.5) + dense).tanh()


def jagged_chain(x, offsets, dense):
    return jagged.jagged_dense_elementwise_add_jagged_output(x.sin(), offsets, dense * 2).tanh()


@pytest.mark.parametrize("chain", [padded_chain, jagged_chain])
def test_pointwise_neighbours_fuse(device, chain):
    x, offsets, dense = (tensor.to(device) for tensor in OPS["add"].arguments(SMALL))
    compiled = torch.compile(chain, fullgraph=True)
    found, (code,) = run_and_get_code(compiled, x, offsets, dense)
    torch.testing.assert_close(found, chain(x, offsets, dense))
    body = re.sub(r"#.*", "", re.search(r"def call\(.*?return \(", code, re.DOTALL)[0])
    assert len(re.findall(r"_fused_\w+(?:\.run)?\(", body)) == 1, body
    assert len(re.findall(r"empty_strided_\w+\(", body)) == 1, body
    assert not re.search(r"opspack\.jagged_(un)?pad", body), body

    offsets[-1] = 2**40
    with pytest.raises(ValueError, match=rf"offsets\[6\] = {2**40} is more than"):
        compiled(x, offsets, dense)
        opspack.check()


def test_large_padding_on_the_cpu_keeps_its_kernel():
    x, offsets = SMALL.values(), SMALL.offsets()
    found, (code,) = run_and_get_code(torch.compile(jagged.jagged_to_padded_dense, fullgraph=True), x, offsets, 2**18)
    assert "opspack_graph.jagged_pad.default(" in code and "cpp_fused" not in code
    assert torch.equal(found, plain.pad(x, [offsets], [2**18]))


def test_fused_padding_is_exact_with_levels(device):
    def round_trip(ids, offsets):
        padded = jagged.jagged_to_padded_dense(ids, offsets, [2, 3], 2**53 + 1)
        return padded, jagged.dense_to_jagged(padded - 1, offsets, len(ids))

    ids, offsets = torch.randint(2**62, (9,)), [torch.tensor([0, 3, 3, 4]).int(), torch.tensor([0, 4, 5, 7, 9])]
    padded, back = torch.compile(round_trip, fullgraph=True)(ids.to(device), [level.to(device) for level in offsets])
    assert torch.equal(padded.cpu(), plain.pad(ids, offsets, [2, 3], 2**53 + 1))
    assert torch.equal(back.cpu(), plain.unpad(padded.cpu() - 1, offsets, 9))


@pytest.mark.parametrize("name", ["dense_bmm", "jagged_bmm", "vector_product", "softmax"])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(device, name, compiled):
    op = OPS[name]
    arguments = moved(op.arguments(SMALL), device)
    function = torch.compile(op.function, fullgraph=True, backend="aot_eager") if compiled else op.function
    with torch.autocast(device, torch.bfloat16):
        found = function(*arguments)
    expected = op.plain(*moved([x.double() if is_float(x) else x for x in arguments], "cpu"))
    assert_matches(found, expected, torch.float32 if name == "softmax" else torch.bfloat16)
    assert torch.autograd.grad(found.sum(), arguments[0])[0].dtype == torch.float32


def test_unpooled_lookups_feed_the_ops(device):
    def pool(indices, offsets):
        return jagged.jagged_reduce(unpooled(indices, offsets), offsets, "mean")

    unpooled = opspack.TableBatchedEmbedding([opspack.Table("item", 50, 8)], pooling="none", device=device)
    indices, offsets = torch.randint(50, (SMALL.rows,), device=device), SMALL.offsets().to(device)
    table = unpooled.table("item").clone().requires_grad_()
    expected = torch.nn.functional.embedding_bag(indices, table, offsets, mode="mean", include_last_offset=True)
    found = torch.compile(pool, fullgraph=True, backend="aot_eager")(indices, offsets)
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    opspack.optim.SGD(unpooled.parameters(), lr=0.5).step()
    torch.testing.assert_close(unpooled.table("item"), table - 0.5 * table.grad)


@pytest.mark.gpu
@each_op
def test_cuda_graph_reads_new_offsets(name):
    """Capture would fail if the op, or its backward, waited for the GPU."""
    op = OPS[name]

    def step(*arguments):
        result = tensors(op.function(*arguments))[0]
        return result.detach(), torch.autograd.grad(result.square().sum(), arguments[0])[0]

    static, fresh = (moved(op.arguments(Batch(lengths)), "cuda") for lengths in [(900, 0, 3, 5), (2, 301, 605, 0)])
    if name in ("index_select", "slice", "masked_select"):
        static[-1] = fresh[-1] = 8000
    step(*static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(*static)
    for old, new in zip(static, fresh, strict=True):
        if torch.is_tensor(old):
            old.detach().copy_(new.detach())
    graph.replay()
    torch.testing.assert_close(found, step(*fresh))


@pytest.mark.gpu
def test_reduce_overhead_mode():
    def attend(x, offsets, dense):
        weights = jagged.jagged_softmax(jagged.jagged_dense_elementwise_mul(x, offsets, dense), offsets)
        return jagged.jagged_jagged_bmm(weights, x, offsets)

    def expected(x, offsets, dense):
        return plain.jagged_bmm(plain.softmax(plain.mul(x, offsets, dense), offsets), x, offsets)

    compiled = torch.compile(attend, fullgraph=True, mode="reduce-overhead")
    for first in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        compare(compiled, expected, moved(OPS["mul"].arguments(Batch((first, 0, 20 - first))), "cuda"))
