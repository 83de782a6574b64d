"""Times other tilings for the rows of the table in `opspack/attention/kernels/tilings.py`, on a GPU.

python -m benchmarks.tune_attention long:128 short:64
"""

import argparse
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

import opspack
from benchmarks.attention_shapes import Shape
from opspack.attention.kernels import tilings
from opspack.attention.kernels.tilings import Tiling
from opspack.meta.attention import ACTIVATIONS

SHAPES = {
    "long": Shape(64, 2048, 0, "full"),
    "medium": Shape(1024, 256, 0, "even"),
    "short": Shape(8192, 64, 0, "even"),
}
CANDIDATES = {
    "long": [
        *[(128, 64, 8, 3), (128, 64, 8, 2), (128, 64, 8, 4), (128, 128, 8, 3), (128, 128, 8, 2), (128, 32, 8, 3)],
        *[(128, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3), (64, 64, 4, 2, False, 168)],
        *[(128, 32, 8, 3, False, 128), (128, 64, 8, 2, False, 128), (64, 32, 4, 2)],
    ],
    "medium": [
        *[(64, 64, 4, 2), (64, 64, 4, 1), (64, 32, 4, 2), (64, 64, 4, 2, True), (64, 32, 4, 2, False, 168)],
        *[(64, 64, 4, 2, False, 128), (32, 32, 2, 2), (128, 32, 8, 2), (64, 32, 4, 3), (64, 16, 4, 3)],
    ],
    "short": [
        *[(32, 32, 2, 1, True, 128), (32, 32, 2, 1, True, 168), (32, 32, 2, 1, True), (32, 32, 2, 1)],
        *[(32, 32, 2, 2, True), (32, 32, 4, 1, True), (16, 16, 1, 1, True), (32, 16, 2, 2, True, 128)],
        *[(64, 64, 4, 1, True, 128), (64, 64, 4, 1, True), (64, 32, 4, 2, True, 168)],
    ],
}
CALLS = 8


def prepare(shape, activation, backward):
    """A call of one op. A backward's arguments are random, which takes the same time and needs no forward."""
    *heads, grad, offsets, _ = shape.inputs("cuda")
    q, k, v = (x.detach() for x in heads)
    if not backward:
        return lambda: opspack.jagged_attention(q, k, v, offsets, activation=activation)
    log_sums, rest = torch.rand(q.shape[1], len(q), device="cuda") + 8, (activation, True, None, 1.0, None, 0, None)
    return lambda: torch.ops.opspack.jagged_attention_backward(grad, v, log_sums, q, k, v, offsets, None, None, *rest)


def forcing(tiling):
    return mock.patch.multiple(tilings, choose=lambda *_: tiling, smaller=lambda _: None)


def fits(job):
    """Compiles a kernel into Triton's cache."""
    shape, activation, backward, tiling = job
    try:
        with forcing(tiling):
            prepare(replace(shape, batch=1), activation, backward)()
    except Exception as error:
        print(f"{job}: {str(error).strip().splitlines()[-1][:80]}")
        return False
    return True


def microseconds(call):
    """From a CUDA graph, which leaves out the host's time."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    graph.replay()
    start.record()
    for _ in range(CALLS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / CALLS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", metavar="KIND:WIDTH")
    rows = [(kind, int(width)) for kind, width in (row.split(":") for row in parser.parse_args().rows)]
    jobs = {}
    for (kind, width), backward, activation in itertools.product(rows, (False, True), ACTIVATIONS):
        options = dict.fromkeys([tilings.choose(kind, width, backward), *(Tiling(*own) for own in CANDIDATES[kind])])
        # A backward on a tile of that many scores spills, and takes long to compile.
        options = [own for own in options if not backward or own.tile * own.step <= 1024 * own.warps]
        jobs[kind, replace(SHAPES[kind], width=width), activation, backward] = options
    flat = [(*key[1:], tiling) for key, options in jobs.items() for tiling in options]
    with ProcessPoolExecutor(min(os.cpu_count(), 16), multiprocessing.get_context("spawn")) as pool:
        usable = set(itertools.compress(flat, pool.map(fits, flat)))
    for (kind, shape, activation, backward), options in jobs.items():
        call, times = prepare(shape, activation, backward), {}
        for tiling in (own for own in options if (shape, activation, backward, own) in usable):
            with forcing(tiling):
                times[tiling] = microseconds(call)
        ranked = ", ".join(f"{tuple(own)} {times[own]:.0f}" for own in sorted(times, key=times.get)[:4])
        way = "backward" if backward else "forward"
        print(f"{kind} {shape.width} {activation} {way}, us: now {times.get(options[0], 0):.0f}; {ranked}", flush=True)


if __name__ == "__main__":
    main()
