"""Every public function under `torch.jit.trace`, `fx.symbolic_trace`, `torch.func` and a second derivative."""

import inspect
import io
import pickle

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import opspack
from tests.jagged.cases import OPS, Batch, is_float
from tests.sparse import cases as sparse

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit.|performance drop)", "error::torch.jit.TracerWarning")

HINTED = ["unpad", "index_select", "slice", "masked_select", "split", "keyed_jagged_index_select_dim1"]
HINTED += ["permute_1D_sparse_data", "permute_2D_sparse_data", "permute_2D_sparse_data_input1D"]


def repaired(rows_per_table, indices, *rest):
    opspack.bounds_check_indices(rows_per_table, indices, *rest)
    return indices + 0


def calls(size):
    """Functions and their arguments. The sizes among those are the ones that differ for another `size`."""
    batch = Batch((3, 0, 7, 1, 0, 5, 2)[:size], width=2)
    found = {name: (op.function, op.arguments(batch)) for name, op in OPS.items()}
    found |= {name: (getattr(opspack, name), arguments) for name, arguments in sparse.arguments(3, size).items()}
    found |= {f"{name}, no hint": (found[name][0], found[name][1][:-1]) for name in HINTED}
    lengths, offsets, rows = batch.ints(batch.lengths), batch.offsets(), torch.randn(size, 4)
    masked = torch.randn(size + 1, 4), torch.randint(-1, size, (size,)), rows, torch.tensor([size - 1])
    batch_of_ids = (
        torch.tensor([4]),
        torch.arange(batch.rows),
        offsets,
        2,
        torch.zeros(1).long(),
        torch.ones(batch.rows),
    )
    others = {
        **{f"asynchronous_{form}_cumsum": (lengths,) for form in ("complete", "inclusive", "exclusive")},
        **{f"masked_index_{kind}": masked for kind in ("put", "put_", "select", "select_")},
        "offsets_range": (offsets[:-1], batch.rows),
        "jagged_1d_to_dense": (torch.randn(batch.rows), offsets, size, float("-inf")),
        "jagged_attention": (*torch.randn(3, batch.rows, 2, 4), offsets),
        "jagged_2d_to_dense": (batch.values(), offsets, size),
        "FloatToFused8BitRowwiseQuantized": (rows,),
        "FloatToFusedNBitRowwiseQuantizedSBHalf": (rows, 4),
        "Fused8BitRowwiseQuantizedToFloatOrHalf": (opspack.FloatToFused8BitRowwiseQuantized(rows), torch.float16),
        "FusedNBitRowwiseQuantizedSBHalfToFloatOrHalf": (opspack.FloatToFusedNBitRowwiseQuantizedSBHalf(rows, 4), 4),
    }
    found |= {name: (getattr(opspack, name), arguments) for name, arguments in others.items()}
    return found | {"bounds": (repaired, batch_of_ids)}


@pytest.fixture(scope="module")
def examples():
    torch.manual_seed(0)
    return calls(4), calls(7)


NAMES = [*OPS, *sparse.NAMES, *(f"{name}, no hint" for name in HINTED), "bounds", "offsets_range"]
NAMES += [name for name in opspack.__all__ if name.startswith(("asynchronous", "masked_index", "Float", "Fused"))]
NAMES += ["jagged_1d_to_dense", "jagged_2d_to_dense", "jagged_attention"]
IN_PLACE = ["bounds", "masked_index_put_", "masked_index_select_"]
NOT_DIFFERENTIABLE = (*IN_PLACE, "Float")


def partial(function, arguments, varies):
    """`function` of the leaves for which `varies(place, leaf)`, with flat results, and their places."""
    leaves, nesting = tree_flatten(arguments)
    places = [place for place, leaf in enumerate(leaves) if varies(place, leaf)]

    def flat(*values):
        given = dict(zip(places, values, strict=True))
        return function(*tree_unflatten([given.get(place, leaf) for place, leaf in enumerate(leaves)], nesting))

    return flat, places


def tensors(result):
    return tuple(leaf for leaf in tree_leaves(result) if leaf is not None)


def fresh(values, grad=False):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(grad and is_float(t)), values)


def two_calls(examples, name):
    """A function of the tensors and the sizes, and two lists of those."""
    (function, first), (_, second) = examples[0][name], examples[1][name]
    others = tree_leaves(second)
    flat, places = partial(function, first, lambda place, leaf: torch.is_tensor(leaf) or leaf != others[place])
    return flat, [tree_leaves(first)[place] for place in places], [others[place] for place in places]


def test_every_function_has_a_case(examples):
    covered = {examples[0][name][0].__name__ for name in NAMES}
    left = {name for name in opspack.__all__ if inspect.isfunction(getattr(opspack, name))} - covered
    left -= {"check", "graphed", "package", "quantize", "replicate", "warm_start"}  # They are no ops.
    assert left == {"bounds_check_indices", "emb_inplace_update", "jagged_to_nested", "nested_to_jagged"}


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_jit_trace_is_right_on_other_inputs(examples, name, device):
    flat, *given = two_calls(examples, name)
    is_size = [not torch.is_tensor(value) for value in given[0]]

    def function(*values):
        return tensors(flat(*[x.shape[0] if size else x for x, size in zip(values, is_size, strict=True)]))

    first, second = ([(x if torch.is_tensor(x) else torch.empty(x)).to(device) for x in values] for values in given)
    stored = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, tuple(fresh(first)), check_trace=False), stored)
    traced = torch.jit.load(io.BytesIO(stored.getvalue()))

    def run(call):
        inputs = fresh(second, not name.startswith(NOT_DIFFERENTIABLE))
        results = tensors(call(*inputs))
        if losses := [result.sin().sum() for result in results if result.requires_grad]:
            sum(losses).backward()
        return results, [x.grad for x in inputs]

    if name == "masked_index_put_":
        second[1] = torch.arange(len(second[1]), device=device)  # On CUDA, duplicates race.
    for _ in range(3):  # TorchScript optimizes a graph after it has run.
        torch.testing.assert_close(run(traced), run(function))


def test_jit_refuses_what_it_cannot_record():
    values, offsets = torch.ones(3, 2), torch.tensor([0, 1, 3])
    with pytest.raises(NotImplementedError, match=r"jit\.trace cannot record jagged_to_nested"):
        torch.jit.trace(lambda x: opspack.jagged_to_nested(x, offsets).values(), values)
    with pytest.raises(NotImplementedError, match="padding_value=1j of jagged_to_padded_dense"):
        torch.jit.trace(lambda x: opspack.jagged_to_padded_dense(x, offsets, 2, 1j), values.cfloat())


def test_the_stored_form_of_a_traced_call():
    call = '[1, "offsets_range", {"offsets": {"tensor": 0}, "range_size": {"number": 1}}]'
    arguments = [torch.tensor([0, 2]), torch.tensor(3)]
    assert torch.ops.opspack.traced_call(arguments, call)[0].tolist() == [0, 1, 0]
    with pytest.raises(RuntimeError, match="upgrade opspack"):
        torch.ops.opspack.traced_call(arguments, call.replace("[1,", "[2,"))


@pytest.mark.parametrize("name", NAMES)
def test_fx_records_one_call(examples, name):
    flat, first, second = two_calls(examples, name)
    traced = torch.fx.symbolic_trace(lambda values: flat(*[values[i] for i in range(len(first))]))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    torch.testing.assert_close(pickle.loads(pickle.dumps(traced))(fresh(second)), flat(*fresh(second)))


def test_fx_traces_nested_views_and_keywords():
    def function(values, offsets):
        doubled, _ = opspack.nested_to_jagged(opspack.jagged_to_nested(values=values, offsets=offsets) * 2)
        return doubled

    assert torch.fx.symbolic_trace(function)(torch.ones(3, 1), torch.tensor([0, 1, 3])).tolist() == [[2.0]] * 3


def test_each_function_has_its_own_limit_of_compiled_graphs():
    lengths = torch.tensor([1, 2])
    with torch._dynamo.config.patch(recompile_limit=1):
        for function in opspack.asynchronous_complete_cumsum, opspack.asynchronous_exclusive_cumsum:
            assert torch.equal(torch.compile(function, backend="eager", fullgraph=True)(lengths), function(lengths))


@pytest.mark.parametrize("name", NAMES)
def test_vmap_is_right_or_refused(examples, name):
    function, arguments = examples[0][name]
    flat, places = partial(function, arguments, lambda place, leaf: torch.is_tensor(leaf))
    stacks = [torch.stack([x, x * 2 if is_float(x) else x]) for x in map(tree_leaves(arguments).__getitem__, places)]
    try:
        found = torch.vmap(lambda *values: tensors(flat(*values)))(*fresh(stacks))
    except NotImplementedError as error:
        assert "torch.vmap cannot batch" in str(error) and name not in ("sum", "softmax", "masked_index_put")
    else:
        looped = [tensors(flat(*[stack[k].clone() for stack in stacks])) for k in range(2)]
        torch.testing.assert_close(found, tuple(map(torch.stack, zip(*looped, strict=True))))


def of_floats(examples, name):
    function, arguments = examples[0][name]
    flat, places = partial(function, arguments, lambda place, leaf: is_float(leaf))
    inputs = tuple(tree_leaves(arguments)[place].double().requires_grad_() for place in places)
    return lambda *values: tuple(result.sin() for result in tensors(flat(*values)) if is_float(result)), inputs


WITHOUT_FLOATS = ("invert", "expand", "jagged_unique", "asynchronous", "offsets", "Fused", "jagged_1d")
DIFFERENTIABLE = [name for name in NAMES if not name.startswith(NOT_DIFFERENTIABLE + WITHOUT_FLOATS)]


@pytest.mark.parametrize("name", [name for name in DIFFERENTIABLE if name != "jagged_attention"])
def test_second_derivatives(examples, name):
    assert torch.autograd.gradgradcheck(*of_floats(examples, name), fast_mode=True)


@pytest.mark.parametrize("name", ["pad", "softmax", "permute_pooled_embs"])
def test_batched_gradients_are_refused(examples, name):
    with pytest.raises(NotImplementedError, match="vectorize=True"):
        torch.autograd.functional.jacobian(*of_floats(examples, name), vectorize=True)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_torch_func_derivatives_are_refused(examples, name, transform):
    function, inputs = of_floats(examples, name)
    with pytest.raises(NotImplementedError, match=r"; use backward\(\) or autograd\.grad"):
        transform(function)(*fresh(inputs))


@pytest.mark.parametrize("name", ["pad", "sum", "permute_pooled_embs", "masked_index_put"])
def test_compiled_forward_mode_is_refused(examples, name):
    function, inputs = of_floats(examples, name)

    def jvp(*values):
        return torch.func.jvp(function, values, values)[1]

    def with_duals(*values, function=function):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(*[forward_ad.make_dual(x, x + 1) for x in values])[0]).tangent

    def around_compiled(*values):
        return with_duals(*values, function=torch.compile(function, backend="aot_eager"))

    for call in (
        torch.compile(jvp, backend="aot_eager"),
        torch.compile(with_duals, backend="aot_eager"),
        around_compiled,
    ):
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            call(*fresh(inputs))


def test_transforms_pass_by_ops_on_constants():
    values, lengths = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([1, 2])

    def loss(scale):
        return (scale * opspack.jagged_reduce(values, opspack.asynchronous_complete_cumsum(lengths))).sum()

    assert torch.func.grad(loss)(torch.ones(())) == 7
    assert torch.func.jacfwd(loss)(torch.ones(())) == 7
