"""The latency of a request to an int8 DLRM on `criteo`, from C++ and from Python, at rest and under deltas.

A request's inputs are on the device already, and it ends when its result is ready there. Tables have a tenth of their
rows, unless `--long` is given on a GPU.
"""

import os
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import opspack
from benchmarks.test_dlrm import mlp
from benchmarks.test_quantized import build_fbgemm, build_opspack
from benchmarks.workloads import WORKLOADS
from opspack.runtime.sources import CSRC
from opspack.serving import machine

BATCHES, ROTATION = (1, 64, 1024), 16
DELTAS_A_SECOND, DELTA_BATCH = 10, 256
PACKAGE_LOOKUP = "import sys; from benchmarks.test_serving import package_lookup; package_lookup(*sys.argv[1:])"


class DLRM(nn.Module):
    def __init__(self, workload, device):
        super().__init__()
        self.features, self.dim = len(workload.shapes), workload.shapes[0].dim
        self.embedding = workload.module(device)
        self.bottom = mlp(13, 512, 256, self.dim).to(device)
        self.top = mlp(self.dim + (self.features + 1) ** 2, 512, 256, 1).to(device)

    def forward(self, indices, offsets, numbers):
        own = self.bottom(numbers)
        vectors = torch.cat([own[:, None], self.embedding(indices, offsets).view(-1, self.features, self.dim)], 1)
        return self.top(torch.cat([own, (vectors @ vectors.mT).flatten(1)], 1))[:, 0].sigmoid()


def criteo(device, long):
    return WORKLOADS["criteo"].on(device if long else "cpu")


def draw(workload, batch, device):
    indices, offsets, *_ = replace(workload, batch=batch).draw(device)
    return indices.int(), offsets.int(), torch.randn(batch, 13, device=device)


def package(model, example, folder):
    batch = Dim("batch", max=65536)
    shapes = [{0: Dim("lookups")}, {0: len(WORKLOADS["criteo"].shapes) * batch + 1}, {0: batch}][: len(example)]
    program = torch.export.export(model, example, dynamic_shapes=tuple(shapes))
    opspack.package(program, folder, inductor_configs={"cpp.vec_isa_ok": True})


def package_lookup(folder, device, long):
    workload = criteo(device, long == "True")
    package(build_opspack(workload, "int8", device), draw(workload, 64, device)[:2], folder)


def build_client(folder):
    (folder / machine.LIBRARY).write_bytes(machine.library_file().read_bytes())
    root = Path(torch.__file__).parent
    source, headers = Path(__file__).with_name("latency.cpp"), [f"-I{root}/include", f"-I{CSRC}/serving"]
    libraries = [f"-L{folder}", f"-L{root}/lib", "-Wl,--no-as-needed", "-lopspack", "-ltorch", "-ltorch_cpu", "-lc10"]
    command = ["g++", "-std=c++20", "-O2", source, "-o", folder / "latency", *headers, *libraries]
    subprocess.run([*command, f"-Wl,-rpath,{folder}:{root}/lib", "-ldl", "-pthread"], check=True)


def save_requests(path, requests):
    with path.open("wb") as file:
        file.write(struct.pack("q", len(requests)))
        for request in requests:
            file.write(struct.pack("q", len(request)))
            for tensor in request:
                file.write(struct.pack(f"{2 + tensor.dim()}q", tensor.is_floating_point(), tensor.dim(), *tensor.shape))
                file.write(tensor.cpu().numpy().tobytes())
    return path


def ask_client(folder, name, commands):
    environment = {**os.environ, "OMP_NUM_THREADS": str(torch.get_num_threads())}
    output = subprocess.check_output(
        [folder / "latency", folder / name], input="\n".join(commands), text=True, env=environment
    )
    return [list(map(float, line.split())) for line in output.splitlines()]


@torch.no_grad()
def time_python(model, requests, seconds, deltas=()):
    """As `print_times` of `latency.cpp`."""
    wait = torch.cuda.synchronize if requests[0][0].is_cuda else lambda: None

    def publish():
        for path in deltas:
            time.sleep(seconds / (len(deltas) + 1))
            model.apply(opspack.Delta.load(path))
        time.sleep(seconds / (len(deltas) + 1))

    for request in 2 * requests:
        model(*request), wait()
    (publisher := threading.Thread(target=publish)).start()
    times = []
    while publisher.is_alive():
        start = time.perf_counter()
        model(*requests[len(times) % len(requests)]), wait()
        times.append(1e6 * (time.perf_counter() - start))
    times.sort()
    return times[len(times) // 2], times[len(times) * 99 // 100], times[-1]


def publish_deltas(model, tracker, workload, folder, count):
    device, optimizer = model.embedding.weight.device, opspack.optim.SGD(model.embedding.parameters(), lr=0.01)
    for number in range(count):
        model(*draw(workload, DELTA_BATCH, device)).sum().backward()
        optimizer.step()
        model.zero_grad()
        (delta := tracker.publish("int8")).save(folder / f"delta{number}")
    return [folder / f"delta{number}" for number in range(count)], delta


def test_latency(request, device, summary, tmp_path):
    torch.manual_seed(0)
    long, started = request.config.getoption("--long"), time.perf_counter()
    workload, seconds, repeats = criteo(device, long), 3.0 if long else 0.4, 1_000_000 if long else 5000
    each = round(seconds * DELTAS_A_SECOND)
    with ThreadPoolExecutor() as pool:
        command = [sys.executable, "-c", PACKAGE_LOOKUP, tmp_path / "lookup", device, str(long)]
        jobs = [
            pool.submit(build_client, tmp_path),
            pool.submit(subprocess.check_call, command, cwd=Path(__file__).parents[1]),
        ]
        tracker = opspack.RowTracker(model := DLRM(workload, device))
        served = opspack.quantize(model, "int8")
        package(served, draw(workload, 64, device), tmp_path / "dlrm")
        paths, delta = publish_deltas(model, tracker, workload, tmp_path, each * len(BATCHES))
        for job in jobs:
            job.result()
    del model, tracker
    summary.append(
        f"{device}, {torch.get_num_threads()} threads, {served.embedding.weight.nbytes / 1e6:,.0f} MB of tables, ready "
        f"after {time.perf_counter() - started:.0f} s; up to {DELTAS_A_SECOND} a second of the like of {delta}"
    )

    def show(what, batch, way, times):
        figures = "median {:8.1f}  p99 {:8.1f}  longest {:8.0f} us".format(*times)
        summary.append(f"{what:<7} batch {batch:<5} {way:<19} {figures}")

    def show_memory(what, sizes):
        host, gpu, host_later, gpu_later = (f"{size / 1e6:,.1f}" for size in sizes)
        summary.append(
            f"{what}, {repeats:,} requests: {host} to {host_later} MB on the host, {gpu} to {gpu_later} on the GPU"
        )

    requests = {batch: [draw(workload, batch, device) for _ in range(ROTATION)] for batch in BATCHES}
    files = {batch: save_requests(tmp_path / f"requests{batch}", own) for batch, own in requests.items()}
    deltas = {batch: paths[n * each : (n + 1) * each] for n, batch in enumerate(BATCHES)}
    cases = [(batch, own) for batch in BATCHES for own in ([], deltas[batch])]
    commands = [" ".join(map(str, ["time", files[batch], seconds, *own])) for batch, own in cases]
    *results, memory = ask_client(tmp_path, "dlrm", [*commands, f"repeat {files[1]} {repeats}"])
    for (batch, own), times in zip(cases, results, strict=True):
        show("DLRM", batch, "C++" + ", deltas" * bool(own), times)
        show("DLRM", batch, "Python" + ", deltas" * bool(own), time_python(served, requests[batch], seconds, own))
    assert served.embedding.sequence == delta.sequence
    show_memory("DLRM", memory)

    file = save_requests(tmp_path / "lookups", lookups := [own[:2] for own in requests[1]])
    ours, memory = ask_client(tmp_path, "lookup", [f"time {file} {seconds}", f"repeat {file} {repeats}"])
    show_memory("Lookup", memory)
    show("Lookup", 1, "C++", ours)
    show("Lookup", 1, "Python", time_python(served.embedding, lookups, seconds))
    request.getfixturevalue("fbgemm")
    show(
        "Lookup",
        1,
        "FBGEMM from Python",
        theirs := time_python(build_fbgemm(workload, "int8", device), lookups, seconds),
    )
    summary.append(f"From C++, the lookup is {theirs[0] / ours[0]:.2f}x FBGEMM's from Python")
