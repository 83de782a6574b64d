"""A TorchRec DLRM training step on `criteo`, on opspack and on FBGEMM: `python -m benchmarks.torchrec_dlrm`.

Each library gets its own process, with one rank and table-wise shards, and the two take turns at the device. The model
has the layers of TorchRec's DLRM example, TF32 products, row-wise Adagrad on the tables and SGD on the rest.
"""

import argparse
import contextlib
import ctypes
import importlib.util
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks import timing
from benchmarks.workloads import WORKLOADS

STEPS = {"cuda": 16, "cpu": 2}  # In a round.
ROUNDS, WARM_UP = 9, 8
DENSE_FEATURES, BOTTOM, TOP = 13, [512, 256, 128], [512, 512, 256, 1]
_REPLY = "reply: "  # Libraries print too.


def build_step(device, batch_size=None):
    """A function that trains on the next batch and returns the loss."""
    import torchrec
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import embeddingbag, sharding_plan, types
    from torchrec.models.dlrm import DLRM
    from torchrec.optim.optimizers import in_backward_optimizer_filter

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    workload = WORKLOADS["criteo"].on(device.type)
    workload = replace(workload, batch=batch_size or workload.batch)
    keys = [f"f{number}" for number in range(len(workload.shapes))]
    tables = [
        torchrec.EmbeddingBagConfig(shape.rows, shape.dim, f"t_{key}", feature_names=[key])
        for key, shape in zip(keys, workload.shapes, strict=True)
    ]
    collection = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRM(collection, DENSE_FEATURES, BOTTOM, TOP, dense_device=device)
    _apply_optimizer_in_backward(torchrec.optim.RowWiseAdagrad, collection.parameters(), {"lr": 0.005, "eps": 1e-8})
    sharder = embeddingbag.EmbeddingBagCollectionSharder()
    placements = {table.name: sharding_plan.table_wise(0) for table in tables}
    plan = sharding_plan.construct_module_sharding_plan(collection, placements, sharder, 1, 1, device.type)
    plan = types.ShardingPlan({"sparse_arch.embedding_bag_collection": plan})
    model = torchrec.distributed.DistributedModelParallel(model, device=device, plan=plan, sharders=[sharder])
    dense_optimizer = torch.optim.SGD([p for _, p in in_backward_optimizer_filter(model.named_parameters())], lr=0.01)

    def draw():
        batch, dense = workload.draw(device), torch.randn(workload.batch, DENSE_FEATURES, device=device)
        return dense, batch.indices, batch.offsets.diff().int(), (dense[:, 0] > 0).float()

    batches = itertools.cycle([draw() for _ in range(4)])

    def step():
        dense, ids, lengths, labels = next(batches)
        logits = model(dense, torchrec.KeyedJaggedTensor(keys, ids, lengths=lengths))
        loss = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], labels)
        loss.backward()
        for optimizer in dense_optimizer, model.fused_optimizer:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return step


def serve(library, device, batch_size):
    """Warms up, then answers each line of input: an empty one with a round's time, and any other with kernel time."""
    if library == "opspack":
        importlib.import_module("opspack.compat").install()
    elif (libtorch := Path(torch.__file__).parent / "lib/libtorch.so").exists():
        ctypes.CDLL(str(libtorch), ctypes.RTLD_GLOBAL)  # As the `fbgemm` fixture does.
    device = torch.empty(0, device=device).device
    os.environ.update(dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"))
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    step = build_step(device, batch_size)

    def time_round(steps):
        start = time.perf_counter()
        loss = float([step() for _ in range(steps)][-1])
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps * 1e3, loss

    def time_kernels():
        timing.profile_gpu(step, result := timing.Result("", "", library, "cuda", 0, 0))
        return [result.kernel_us / 1e3]

    answers = (time_kernels() if line.strip() else time_round(STEPS[device.type]) for line in sys.stdin)
    for answer in itertools.chain([time_round(WARM_UP)], answers):
        print(f"\n{_REPLY}{json.dumps(answer)}", flush=True)
    torch.distributed.destroy_process_group()


def _reply(worker):
    for line in worker.stdout:
        if line.startswith(_REPLY):
            return json.loads(line.removeprefix(_REPLY))
    sys.exit(f"{' '.join(worker.args)} failed")


@contextlib.contextmanager
def warm_workers():
    libraries = ["opspack", "fbgemm"] if importlib.util.find_spec("fbgemm_gpu") else ["opspack"]
    command = [sys.executable, "-m", "benchmarks.torchrec_dlrm", *sys.argv[1:], "--serve"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(subprocess.Popen([*command, name], **pipes)) for name in libraries}
        losses = [_reply(worker)[1] for worker in workers.values()]
        print(f"loss after {WARM_UP} steps:", ", ".join(f"{n} {x:.5f}" for n, x in zip(workers, losses, strict=True)))
        if not math.isclose(losses[0], losses[-1], rel_tol=1e-2):
            sys.exit("the losses differ, so the libraries are not doing equal work")
        yield workers


def compare(workers, what, rounds, request=""):
    times = {name: [] for name in workers}
    for _, (name, worker) in itertools.product(range(rounds), workers.items()):
        print(request, file=worker.stdin, flush=True)
        times[name].append(_reply(worker)[0])
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, own in times.items():
        print(f"{name}, {what}: {medians[name]:.2f} ms a step (rounds from {min(own):.2f} to {max(own):.2f})")
    print(f"lead: {medians['fbgemm'] / medians['opspack']:.2f}x" if "fbgemm" in medians else "FBGEMM is not installed")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, help="samples in a step (default: the workload's)")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve, arguments.device, arguments.batch)
        return
    with warm_workers() as workers:
        compare(workers, "wall clock", ROUNDS)
        if arguments.device == "cuda":
            compare(workers, "kernel time", 3, "kernels")


if __name__ == "__main__":
    main()
