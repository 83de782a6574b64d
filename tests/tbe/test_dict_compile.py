"""`EmbeddingDict`, `lookup` and `matrix` under compilers, tracers and CUDA graphs."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import opspack
from opspack import Jagged
from opspack.tbe.pack import pack
from tests.tbe import by_name, plain


def test_one_graph_serves_batches_of_any_size(device):
    module = by_name.build(device)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert "lookups" in repr(by_name.check(module, by_name.draw(module, 7, longest=20), compiled))
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in 13, 40:
            by_name.check(module, by_name.draw(module, size, longest=size + 2), compiled)


@pytest.mark.parametrize("form", ["padded", "weighted", "nested"])
def test_static_sizes_and_features_left_out(form):
    module = by_name.build()
    compiled, batch = torch.compile(module, fullgraph=True, backend="aot_eager"), by_name.draw(module, 5, [form])
    by_name.check(module, batch, compiled)
    by_name.check(module, {"tags": batch["tags"]}, compiled)


@pytest.mark.parametrize("flat", [False, True])
def test_lookup_and_matrix_compile(device, flat):
    module = opspack.TableBatchedEmbedding(by_name.TABLES, device=device) if flat else by_name.build(device)

    def loss(ids):
        return (module.lookup("item", ids) @ module.matrix("item").t()).sin().sum() + module.lookup("tag", ids).sum()

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 3, 7:
        ids = torch.randint(5, (size, 2), device=device)
        got, wanted = (torch.autograd.grad(own(ids), module.weight)[0] for own in (compiled, loss))
        assert "lookups" in repr(got)
        torch.testing.assert_close(got.to_dense(), wanted.to_dense())


@pytest.mark.parametrize("forms", ["wd", "w:2:1,0"])
def test_opcheck_of_packing(device, forms):
    module = by_name.build(device, bounds="ignore")
    values, offsets, weights = by_name.draw_feature(module, "tags", "weighted", 6)
    spec, weights = module._spec + "|a:2:mean:1,b:2:sum:-1", weights.detach().nan_to_num().requires_grad_()
    tensors = [values, offsets, weights, *([values[:6].clone()] if forms == "wd" else [])]
    torch.library.opcheck(pack.definition, (tensors, forms, spec))


def test_an_exported_program_is_saved_and_serves_other_sizes(tmp_path):
    module = by_name.build()
    batch, other = (by_name.draw(module, size, by_name.FORMS[:3], size) for size in (6, 9))
    sizes = torch.export.ShapesCollection()
    for tensor in filter(torch.is_tensor, tree_leaves(batch)):
        sizes[tensor] = [torch.export.Dim.DYNAMIC] * tensor.ndim
    torch.export.save(torch.export.export(module, (batch,), dynamic_shapes=sizes), tmp_path / "module.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "module.pt2").module()(other), module(other))


def test_outputs_changed_in_place():
    module, ids = by_name.build(), torch.tensor([1, 2])

    def loss():
        outputs = module({"user": ids, "tags": ids})
        return (outputs["tags"].sin() * outputs["user"].relu_()).sum()

    runs = torch.compile(loss, fullgraph=True, backend="aot_eager"), loss
    torch.testing.assert_close(*(torch.autograd.grad(run(), module.weight)[0].to_dense() for run in runs))
    wanted = loss()
    with torch.inference_mode():
        assert loss() == wanted


def test_vmap_is_refused():
    module = by_name.build()
    with pytest.raises(NotImplementedError, match="one larger batch"):
        torch.vmap(lambda ids: module({"user": ids}))(torch.ones(2, 3, dtype=torch.int64))


def test_sizes_that_depend_on_data():
    module = by_name.build()

    def loss(ids, offsets):
        outputs = module(dict.fromkeys(module.features, Jagged(ids[ids > 0], offsets)))
        return sum([output.sin().sum() for output in outputs.values()])

    batch, runs = (
        (torch.tensor([1, 0, 2, 3]), torch.tensor([0, 1, 3])),
        (loss, torch.compile(loss, fullgraph=True, backend="aot_eager")),
    )
    torch.testing.assert_close(*(torch.autograd.grad(run(*batch), module.weight)[0].to_dense() for run in runs))


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = by_name.build()

    def forward(self, ids, values, offsets):
        found = self.embedding(
            {"user": ids, "tags": Jagged(values, offsets), "friends": ids[:, None], "topics": ids[:, None]}
        )
        rows = found["user"] + found["tags"] + found["friends"][:, 0] + found["topics"][:, 0]
        return (rows + self.embedding.lookup("user", ids)) @ self.embedding.matrix("tag").t()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["fx", "jit", "export"])
def test_a_trace_serves_other_batches(tracer):
    model = Model()
    first, second = ((torch.randint(5, (size,)), *plain.draw([5], size, 6)) for size in (4, 9))
    if tracer == "export":
        sizes = [{0: torch.export.Dim.DYNAMIC}] * 3
        traced = torch.export.export(model, first, dynamic_shapes=sizes).module()
    else:
        traced = torch.fx.symbolic_trace(model) if tracer == "fx" else torch.jit.trace(model, first)
    torch.testing.assert_close(traced(*second), model(*second))


@pytest.mark.gpu
def test_a_captured_step_follows_new_offsets():
    modules = [by_name.build("cuda") for _ in range(2)]
    modules[1].load_state_dict(modules[0].state_dict())
    optimizers = [opspack.optim.SGD(module.parameters(), lr=0.01) for module in modules]
    values, offsets = (
        torch.zeros(40, dtype=torch.int64, device="cuda"),
        torch.zeros(7, dtype=torch.int64, device="cuda"),
    )

    def step(module, optimizer):
        optimizer.zero_grad()
        outputs = module(dict.fromkeys(module.features, Jagged(values, offsets)))
        (sum(output.sin().sum() for output in outputs.values()) + module.matrix("tag").square().sum()).backward()
        optimizer.step()

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        for pair in zip(modules, optimizers, strict=True):
            step(*pair)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step(modules[0], optimizers[0])
    for _ in range(3):
        values.random_(5)
        offsets.copy_(plain.draw([5], 6, 6)[1])
        graph.replay()
        step(modules[1], optimizers[1])
    torch.testing.assert_close(modules[0].weight, modules[1].weight)


@pytest.mark.gpu
def test_a_call_never_waits_for_the_gpu():
    module = by_name.build("cuda")
    batch = by_name.draw(module)
    by_name.check(module, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        sum(output.sum() for output in module(batch).values()).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert "lookups" in repr(module.weight.grad)
