import ctypes
import time
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from benchmarks import report, timing

RESULTS = []


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", choices=["cpu", "cuda"], default=default, help="where to run the benchmarks")
    parser.addoption("--kernels", action="store_true", help="list the time of each of opspack's GPU kernels")
    parser.addoption("--long", action="store_true", help="serving: tables of full size, and a million requests")
    transfer = parser.getgroup("transfer", "the masked-index benchmark")
    transfer.addoption("--rows", type=int, help="rows in a transfer (default: 1024, and as many as make 64 MiB)")
    transfer.addoption("--width", type=int, default=128, help="fp16 elements in a row")
    transfer.addoption("--pipeline", choices=["off", "on", "both"], default="both", help="use_pipeline")
    transfer.addoption("--sms", type=int, default=-1, help="preferred_sms in pipeline mode")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("--device")


@pytest.fixture(scope="session")
def fbgemm():
    # Beside a CUDA build of torch, FBGEMM's CPU wheel otherwise binds to a copy of cpuinfo that was never filled in,
    # finds no AVX2, and runs scalar code at a tenth of its speed.
    if (library := Path(torch.__file__).parent / "lib/libtorch.so").exists():
        ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
    return pytest.importorskip("fbgemm_gpu", reason="FBGEMM is not installed", exc_type=(ImportError, OSError))


@pytest.fixture
def measure(benchmark, device):
    """`measure(group, case, contender, call, floor_bytes)` times `call` and adds it to the closing tables."""

    def run(group, case, contender, call, floor_bytes):
        benchmark.group = f"{group} {case} ({timing.CALLS} calls)"
        benchmark.pedantic(timing.run_round, (call, device), rounds=timing.warm_up(call, device))
        if benchmark.disabled:
            return
        wall_us = benchmark.stats["median"] / timing.CALLS * 1e6
        result = timing.Result(group, case, contender, device, wall_us, floor_bytes / timing.copy_rate(device))
        if device == "cuda":
            timing.profile_gpu(call, result)
        benchmark.extra_info.update(asdict(result))
        RESULTS.append(result)

    return run


@pytest.fixture
def take_turns(device):
    """`take_turns(group, case, calls)` adds the wall clock of each contender's list of calls to the closing tables."""

    def run(group, case, calls):
        for contender, wall_us in timing.take_turns(calls, device).items():
            RESULTS.append(timing.Result(group, case, contender, device, wall_us, 0))

    return run


@pytest.fixture
def time_briefly(device):
    """`time_briefly(group, case, contender, call)` makes three rounds only, for calls that change what they time."""

    def run(group, case, contender, call):
        timing.run_round(call, device)
        start = time.perf_counter()
        timing.run_round(call, device)
        result = timing.Result(group, case, contender, device, (time.perf_counter() - start) / timing.CALLS * 1e6, 0)
        if device == "cuda":
            timing.profile_gpu(call, result)
        RESULTS.append(result)

    return run


@pytest.fixture(scope="module")
def summary(request):
    """Lines to print once the module has run."""
    lines = []
    yield lines
    plugins = request.config.pluginmanager
    with plugins.getplugin("capturemanager").global_and_fixture_disabled():
        plugins.getplugin("terminalreporter").write_line("\n".join(["", "", *lines]))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not RESULTS:
        return
    device = RESULTS[0].device
    name = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    terminalreporter.section(f"{name}, torch {torch.__version__}, copy rate {timing.copy_rate(device) / 1e3:.0f} GB/s")
    for line in report.tables(RESULTS, config.getoption("--kernels")):
        terminalreporter.write_line(line)
