"""Every family gives the same results in threads, on side streams, in workers, and whatever state the cache is in."""

import os
import site
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import opspack
from opspack.runtime import cache, nvrtc
from opspack.runtime.sources import Source
from tests import emulator
from tests.jagged import cases as jagged
from tests.quantized import plain as quantized
from tests.sparse import cases as sparse
from tests.tbe import plain as tbe
from tests.transfer import helpers as transfer


def differentiated(function, arguments):
    def call(*own):
        results = function(*own)
        outputs, inputs = sparse.floats(results), sparse.floats(own)
        return results, torch.autograd.grad(outputs, inputs, [*map(torch.ones_like, outputs)]) if outputs else ()

    return call, arguments


def train(weight, indices, offsets, **options):
    tables = [opspack.Table("a", 500, 8)]
    module = opspack.TableBatchedEmbedding(tables, device="meta", **options).to_empty(device=weight.device)
    optimizer = opspack.optim.RowwiseAdagrad(module.parameters())
    with torch.no_grad():
        module.weight.copy_(weight)
    module(indices, offsets).sum().backward()
    optimizer.step()
    return module(indices, offsets)


def train_on_host(*arguments):
    return train(*arguments, location="host", cache_rows=100)


def serve(values, indices, offsets):
    module = opspack.QuantizedTableBatchedEmbedding([opspack.Table("a", 500, 8)], "int8", device=values.device)
    module.update_rows("a", indices[: len(values)], values)
    return module(indices, offsets), module.dequantize("a")


def update_in_place(first, second, *rest):
    buffers = first.clone(), second.clone()
    opspack.emb_inplace_update(*buffers, *rest)
    return buffers


def put_and_select(dst, indices, values):
    table = opspack.masked_index_put_(dst.detach().clone(), indices, values.detach())
    return table, opspack.masked_index_select(values.detach(), indices, table)


def embedding_calls():
    arguments = torch.randn(4000), *tbe.draw([500], 300, 9)
    return [(train, arguments), (train_on_host, arguments)]


def train_raw_ids(indices, offsets, queries):
    """By name, on a table that the second step finds full."""
    features = {"bags": opspack.Feature("a", "mean"), "rows": opspack.Feature("a", "none")}
    module = opspack.EmbeddingDict([opspack.DynamicTable("a", 600, 8)], features, device=indices.device)
    optimizer = opspack.optim.Adam(module.parameters())
    for ids in indices << 40, indices + 1:
        outputs = module(dict.fromkeys(features, opspack.Jagged(ids, offsets)))
        outputs["scores"] = module.dot("a", queries, ids[: len(queries), None])
        sum(output.sum() for output in outputs.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return outputs, module.entries("a")


def dynamic_calls():
    return [(train_raw_ids, (*tbe.draw([500], 300, 9), torch.randn(50, 8)))]


def attention_calls():
    offsets = tbe.draw([1], 6, 80)[1]
    return [differentiated(opspack.jagged_attention, (*torch.randn(3, int(offsets[-1]), 2, 16), offsets))]


def jagged_calls():
    return [differentiated(op.function, op.arguments(jagged.Batch())) for op in jagged.OPS.values()]


def sparse_calls():
    return [differentiated(getattr(opspack, name), arguments) for name, arguments in sparse.arguments().items()]


def transfer_calls():
    return [(put_and_select, transfer.arguments("put", "cpu"))]


def quantized_calls():
    described, views = quantized.describe([(50, 8, "int8")], placements=[3])
    described[1] = described[0].clone()  # On a GPU, this placement names the second buffer.
    updates = quantized.draw_updates(views, 30)
    return [(serve, (torch.randn(400, 8), *tbe.draw([500], 300, 9))), (update_in_place, (*described, *updates))]


FAMILIES = {
    "embedding": embedding_calls,
    "dynamic": dynamic_calls,
    "attention": attention_calls,
    "jagged": jagged_calls,
    "sparse": sparse_calls,
    "transfer": transfer_calls,
    "quantized": quantized_calls,
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def calls_of(family, device, seed=0):
    torch.manual_seed(seed)
    return [(function, sparse.on(device, arguments)) for function, arguments in FAMILIES[family]()]


def run(calls):
    results = [function(*arguments) for function, arguments in calls]
    return tree_map_only(torch.Tensor, lambda result: result.detach().cpu(), results)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@each_family
def test_threads_on_their_own_streams(device, family):
    work = [calls_of(family, device, seed) for seed in range(4)]
    expected = [*map(run, work)]

    def in_thread(calls):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [run(calls) for _ in range(3)]

    with ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(in_thread, work)], [[results] * 3 for results in expected])


@pytest.mark.gpu
@each_family
def test_kernels_wait_for_the_current_stream(family):
    """The arguments are zeros until a busy side stream fills them, so a kernel on another stream would be early."""
    for function, arguments in calls_of(family, "cuda"):
        expected = run([(function, arguments)])
        with torch.cuda.stream(torch.cuda.Stream()):
            late = sparse.on("cuda", tree_map_only(torch.Tensor, torch.zeros_like, arguments))
            torch.cuda._sleep(50_000_000)
            for target, source in zip(tree_leaves(late), tree_leaves(arguments), strict=True):
                if torch.is_tensor(target):
                    target.detach().copy_(source.detach())
            assert_same(run([(function, late)]), expected)


class Forwards(torch.utils.data.Dataset):
    """Its one item has the results of the ops that train nothing. `tests/runtime` tests the embedding's workers."""

    def __len__(self):
        return 1

    @torch.no_grad()
    def __getitem__(self, number):
        return [run(calls_of(family, "cpu")) for family in ("attention", "jagged", "sparse", "transfer", "quantized")]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_data_loader_workers(context):
    expected = Forwards()[0]  # So that a fork comes after the kernels have run.
    (found,) = torch.utils.data.DataLoader(
        Forwards(), None, num_workers=1, multiprocessing_context=context, timeout=300
    )
    assert_same(found, expected)


COUNT = """
import sys, warnings, torch, opspack
warnings.filterwarnings("error", "opspack uses its slow")
print(opspack.asynchronous_complete_cumsum(torch.tensor([2, 3], device=sys.argv[1])).tolist())
"""


def start(device, **environment):
    inherited = {key: value for key, value in os.environ.items() if key not in ("OPSPACK_CACHE_DIR", "XDG_CACHE_HOME")}
    options = {"cwd": Path(__file__).parents[1], "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", COUNT, device], env={**inherited, **environment}, **options)


def finish(process):
    """Checks its result, and returns its warnings."""
    output, errors = process.communicate(timeout=600)
    assert (process.returncode, output) == (0, "[0, 2, 5]\n"), errors
    return errors


@pytest.mark.gpu
def test_eight_processes_compile_on_one_cold_cache(tmp_path):
    for process in [start("cuda", OPSPACK_CACHE_DIR=str(tmp_path)) for _ in range(8)]:
        assert "cannot keep kernels" not in finish(process)
    assert len(list(tmp_path.glob("*_cu-*.bin"))) == 1


@pytest.mark.skipif(not emulator.has_nvrtc(), reason="needs NVRTC")
def test_a_cut_cuda_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("OPSPACK_CACHE_DIR", str(tmp_path))
    source = Source.of("jagged/link.cu", {})
    entry = nvrtc.binary(source, 90)
    size = entry.stat().st_size
    os.truncate(entry, size // 2)
    assert nvrtc.binary(source, 90) == entry and cache.usage() == (1, size)


def test_kernels_compile_without_a_writable_home(device, tmp_path):
    """The home is a file, since permissions do not stop root."""
    (tmp_path / "home").touch()
    process = start(device, HOME=str(tmp_path / "home"), PYTHONUSERBASE=site.getuserbase())
    assert "Set OPSPACK_CACHE_DIR" in finish(process)
