"""The one timer that all benchmarks use."""

import functools
import statistics
import time
from dataclasses import dataclass, field

import torch

CALLS = 8  # In a timed round. Give a benchmark a number of rotating inputs that divides it.
ROUNDS = 7


@dataclass
class Result:
    group: str  # What is timed, such as "tbe step".
    case: str  # The workload.
    contender: str  # "opspack", or a peer. Variants add a suffix: "fbgemm-v2".
    device: str
    wall_us: float  # A call, back to back, host overhead included; the median round.
    floor_us: float  # The bytes that must move, over the measured copy rate.
    kernel_us: float = 0.0  # Summed GPU time of a call's kernels, copies and fills.
    launches: float = 0.0
    peak_bytes: int = 0  # GPU memory that a call takes, its output included, beyond what was held before.
    kernels: dict[str, float] = field(default_factory=dict)


def run_round(call, device):
    for _ in range(CALLS):
        call()
    if device == "cuda":
        torch.cuda.synchronize()


def warm_up(call, device):
    """Runs two rounds, and returns how many to time: fewer if they are slow, and so steady."""
    run_round(call, device)
    start = time.perf_counter()
    run_round(call, device)
    return ROUNDS if time.perf_counter() - start < (0.25 if device == "cuda" else 1) else 3


def take_turns(calls, device, rounds=15):
    """For each contender, the median microseconds of one of its `calls`. In a round, each makes all of its own."""
    seconds = {name: [] for name in calls}
    for _ in range(2 + rounds):
        for name, own in calls.items():
            start = time.perf_counter()
            for call in own:
                call()
            if device == "cuda":
                torch.cuda.synchronize()
            seconds[name].append((time.perf_counter() - start) / len(own))
        if len(seconds[name]) >= 5 and sum(seconds[name][2:]) * len(own) > 3:  # Slow rounds are steady.
            break
    return {name: statistics.median(own[2:]) * 1e6 for name, own in seconds.items()}


@functools.cache
def copy_rate(device):
    """Bytes read plus bytes written by a large copy, per microsecond."""
    source = torch.rand(2**29 if device == "cuda" else 2**26, device=device)
    sink = torch.empty_like(source)
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        run_round(lambda: sink.copy_(source), device)
        seconds.append(time.perf_counter() - start)
    return 2 * source.nbytes * CALLS / min(seconds) / 1e6


def profile_gpu(call, result):
    """Fills in the kernel times, launches and peak memory."""
    held = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_round(call, "cuda")
    result.peak_bytes = torch.cuda.max_memory_allocated() - held
    events = [event for event in profile.key_averages() if event.device_time_total]
    result.kernels = {event.key: event.device_time_total / CALLS for event in events}
    result.kernel_us = sum(result.kernels.values())
    result.launches = sum(event.count for event in events) / CALLS
