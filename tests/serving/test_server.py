"""From training to a C++ process: the example server, built by the command in the docs, with an empty environment."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import opspack
from opspack.demo import data
from opspack.demo.model import DLRM
from tests.serving import test_ops
from tests.serving.loaded import Function, export

DTYPES = {"Float": torch.float32, "Long": torch.int64, "BFloat16": torch.bfloat16}
QUICK = {"cpp.vec_isa_ok": True}
_built = []


def build_server(folder):
    """One server serves any package, so it is built in the first."""
    if not _built:
        page = (Path(__file__).parents[2] / "docs/serving.md").read_text()
        command = re.search(r"^g\+\+ .*?[^\\]$", page, re.MULTILINE | re.DOTALL)[0]
        environment = {**os.environ, "TORCH": str(Path(torch.__file__).parent)}
        subprocess.run(["sh", "-c", command], cwd=folder, env=environment, check=True)
        _built.append(folder / "server")
    return _built[0]


def request(*arguments):
    names = {dtype: name for name, dtype in DTYPES.items()}
    tensors = [own for own in tree_leaves(arguments) if own is not None]
    words = [word for own in tensors for word in (names[own.dtype], own.dim(), *own.shape, *own.flatten().tolist())]
    return " ".join(map(str, ["run", *words]))


def results(answer):
    status, *words = answer.split()
    assert status == "ok", answer
    tensors = []
    while words:
        dtype, start = DTYPES[words[0]], 2 + int(words[1])
        end = start + (shape := torch.Size(map(int, words[2:start]))).numel()
        tensors.append(torch.tensor(list(map(float, words[start:end])), dtype=torch.float64).to(dtype).view(shape))
        words = words[end:]
    return tensors


@contextlib.contextmanager
def serving(folder, threads):
    """Gives a function that sends some commands at once, and returns their answers."""
    kept = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES")  # A container may need these to find its GPU.
    environment = {name: os.environ[name] for name in kept if name in os.environ}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([build_server(folder), folder, str(threads)], env=environment, **pipes) as server:

        def ask(*commands):
            server.stdin.write("".join(f"{command}\n" for command in commands))
            server.stdin.flush()
            lines = [server.stdout.readline().rstrip("\n").partition(" ") for _ in commands]
            assert all(number for number, _, _ in lines), f"the server ended with status {server.wait()}"
            return [answer for _, _, answer in sorted(lines, key=lambda line: int(line[0]))]

        yield ask
        libraries = Path(f"/proc/{server.pid}/maps").read_text()
        assert "libopspack" in libraries and not re.search("libpython|libtorch_python", libraries)
    assert server.returncode == 0


def matches(answer, expected):
    return torch.allclose(results(answer)[0], expected.cpu(), atol=1e-4)


def test_the_demo_is_trained_packaged_served_and_refreshed(device, tmp_path):
    samples = data.Samples(data.generate(0, 4000, 50, 40), 0, torch.device(device))
    model = DLRM(samples.user_count, samples.item_count).to(device)
    dense = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = opspack.optim.Adagrad(model.embedding.parameters(), lr=0.05), torch.optim.Adagrad(dense, lr=0.05)

    def train():
        for part in samples.training[torch.randperm(len(samples.training))[:256]].split(64):
            *inputs, clicks = samples.batch(part)
            F.binary_cross_entropy_with_logits(model(*inputs), clicks).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    train()
    tracker = opspack.RowTracker(model)
    served, batch = opspack.quantize(model, "int8"), Dim("batch")
    batches = [samples.batch(samples.held_out[:size])[:2] for size in (8, 1, 300)]
    shapes = (
        {0: batch},
        {"user": {0: batch}, "item": {0: batch}, "history": opspack.Jagged({0: Dim("ids")}, {0: batch + 1})},
    )
    program = torch.export.export(served, batches[0], dynamic_shapes=shapes)
    opspack.package(program, tmp_path / "package", inductor_configs=QUICK)

    with serving(tmp_path / "package", 3) as ask:
        for own in batches:
            assert matches(*ask(request(*own)), served(*own))

        numbers, features = batches[0]
        good, history = request(numbers, features), features["history"]
        bad_offsets = history._replace(offsets=torch.cat([history.offsets[:-1], history.offsets[-1:] + 1]))
        for bad in {"item": torch.cat([features["item"][:-1], features["item"][-1:] + 40])}, {"history": bad_offsets}:
            words = test_ops.outcome(lambda given: served(numbers, given), features | bad)
            answers = ask(*4 * [request(numbers, features | bad), good])
            assert answers[::2] == 4 * [f"error {words}"]
            assert all(matches(answer, served(numbers, features)) for answer in answers[1::2])
        assert ask(request(numbers[:, :1], features))[0].startswith("error dense has shape [8, 1]")

        expected = [served(numbers, features)]
        for sequence in 1, 2:
            train()
            (delta := tracker.publish("int8")).save(tmp_path / f"delta {sequence}")
            expected.append(served.apply(delta)(numbers, features))
        assert ask(f"apply {tmp_path}/delta 2")[0].startswith("error delta 2 follows 1, but the model is at 0")
        for sequence, before, after in zip((1, 2), expected, expected[1:], strict=False):
            answers = ask(*20 * [good], f"apply {tmp_path}/delta {sequence}", *40 * [good])
            assert answers.pop(20) == f"ok {sequence}"
            assert all(matches(answer, before) != matches(answer, after) for answer in answers)
            assert matches(*ask(good), after)
        assert ask(f"apply {tmp_path}/delta 2")[0].startswith("error delta 2 is a repeat")
        assert matches(*ask(request(*batches[2])), opspack.quantize(model, "int8")(*batches[2]))


def sequence_model(embedding, ids, offsets, slots):
    """It has float tables, sizes as arguments and from data, Triton kernels on a GPU, and a write in place."""
    rows = embedding({"list": opspack.Jagged(ids, offsets)})["list"]
    heads = torch.cat([rows, rows.sin()], 1).view(-1, 1, 16)
    attended = opspack.jagged_attention(heads, heads, heads, offsets)[:, 0]
    padded = opspack.jagged_to_padded_dense(attended, offsets, offsets.shape[0])
    state = opspack.masked_index_put_(padded.new_zeros(9, 16), slots, opspack.jagged_reduce(attended, offsets))
    return state, opspack.dense_to_jagged(padded.cos(), offsets)


def test_a_model_of_many_ops(device, tmp_path):
    def draw(*size):
        batch = test_ops.Batch(device, *size)
        return batch.ids, batch.offsets, torch.randperm(9, device=device)[: batch.segments]

    model = Function(sequence_model, opspack.EmbeddingDict(test_ops.TABLES, test_ops.FEATURES, device=device))
    opspack.package(export(model.requires_grad_(False), draw(5, 9)), tmp_path / "package", inductor_configs=QUICK)
    with serving(tmp_path / "package", 1) as ask, torch.no_grad():
        for given in draw(5, 9), draw(1, 30), draw(8, 60):
            bad = *given[:2], torch.cat([given[2][:-1], given[2][-1:] + 9])
            refusal, answer = ask(request(bad), request(given))
            assert refusal == f"error {test_ops.outcome(model, bad)}"
            torch.testing.assert_close(results(answer), list(model(given)), check_device=False, atol=1e-4, rtol=0)
