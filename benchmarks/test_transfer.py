"""Host-to-device `masked_index_put_` of fp16 rows, beside a pinned copy with and without `index_copy_`.

Options: --rows, --width, --pipeline and --sms.
"""

import itertools
import statistics

import pytest
import torch

from benchmarks import timing
from opspack.transfer import host_memory, masked_index_put_

LARGE_BYTES = 64 << 20
POOL_BYTES = 512 << 20  # Far above any cache, so that each call's rows cross the link.
MATRIX_SIZE = 8192


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    large = max(LARGE_BYTES // (2 * option("--width")), 1)
    ours = {"off": ["opspack"], "on": ["opspack-pipeline"], "both": ["opspack", "opspack-pipeline"]}
    contenders = ["pinned_copy", "copy+index_copy", *ours[option("--pipeline")]]
    if option("--device") == "cpu":  # Pipeline mode changes nothing there.
        contenders = [*contenders[:2], "opspack"]
    if metafunc.function is test_beside_matmul:
        sizes, contenders = [large], ["nothing", *contenders]
    else:
        sizes = list(dict.fromkeys([1024, large]))
    sizes = [option("--rows")] if option("--rows") else sizes
    metafunc.parametrize(("rows", "contender"), list(itertools.product(sizes, contenders)))


@pytest.fixture(scope="module")
def pool(request, device):
    """Random bits in registered host memory, as fp16."""
    option = request.config.getoption
    size = max(POOL_BYTES, 2 * 2 * option("--width") * (option("--rows") or 1024))
    words = host_memory.allocate((size // 8 + 1,), torch.int64, torch.device(device))
    return words.copy_(torch.empty_like(words, device=device).random_()).view(torch.float16)


def transfer(config, pool, rows, contender, device):
    """A call that moves the pool's next slice to the device, once it is seen to be right, and the slice's bytes."""
    width, sms = config.getoption("--width"), config.getoption("--sms")
    slices = pool[: len(pool) // (rows * width) * rows * width].view(-1, rows, width)[:4096].unbind()
    table = torch.zeros(4 * rows, width, dtype=pool.dtype, device=device)
    staged = torch.zeros(rows, width, dtype=pool.dtype, device=device)
    indices = torch.randperm(len(table), device=device)[:rows]
    count = torch.tensor([rows], dtype=torch.int32, device=device)
    move = {
        "pinned_copy": lambda values: staged.copy_(values, non_blocking=True),
        "copy+index_copy": lambda values: table.index_copy_(0, indices, staged.copy_(values, non_blocking=True)),
        "opspack": lambda values: masked_index_put_(table, indices, values, count),
        "opspack-pipeline": lambda values: masked_index_put_(table, indices, values, count, True, sms),
    }[contender]

    move(slices[-1])
    arrived = staged.view(torch.int16) if contender == "pinned_copy" else table.view(torch.int16)[indices]
    assert torch.equal(arrived, slices[-1].view(torch.int16).to(device))
    fresh = itertools.cycle(slices)
    return lambda: move(next(fresh)), staged.nbytes


def test_masked_index_put(request, benchmark, measure, summary, pool, device, rows, contender):
    call, size = transfer(request.config, pool, rows, contender, device)
    case = f"{rows} x {request.config.getoption('--width')}"
    # On a GPU the link sets the floor, and the pinned copy measures it.
    measure("masked_index_put", case, contender, call, 2 * size if device == "cpu" else 0)
    if benchmark.disabled:
        return
    line = f"{case:14} {contender:17} {size / benchmark.extra_info['wall_us'] / 1e3:6.1f} GB/s by wall clock"
    if kernel_us := benchmark.extra_info["kernel_us"]:
        line += f", {size / kernel_us / 1e3:6.1f} GB/s by GPU time ({kernel_us:.1f} us)"
    summary.append(line)


def test_beside_matmul(request, benchmark, summary, device, rows, contender):
    """What a stream of transfers and a stream of matrix products cost each other, when they start together."""
    if device != "cuda":
        pytest.skip("needs a CUDA device")
    calls = {}
    if contender != "nothing":
        calls["transfer"], _ = transfer(request.config, request.getfixturevalue("pool"), rows, contender, device)
    left, right, out = torch.randn(3, MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16, device=device)
    calls["matmul"] = lambda: torch.mm(left, right, out=out)
    streams = {name: torch.cuda.Stream() for name in calls}
    times = {name: [] for name in calls}
    torch.cuda.synchronize()

    def run_round():
        starts = {name: stream.record_event(torch.cuda.Event(enable_timing=True)) for name, stream in streams.items()}
        for _, name in itertools.product(range(timing.CALLS), calls):
            with torch.cuda.stream(streams[name]):
                calls[name]()
        ends = {name: stream.record_event(torch.cuda.Event(enable_timing=True)) for name, stream in streams.items()}
        torch.cuda.synchronize()
        for name in calls:
            times[name].append(starts[name].elapsed_time(ends[name]) * 1e3 / timing.CALLS)

    benchmark.group = f"bf16 matmul of {MATRIX_SIZE} beside transfers of {rows} rows ({timing.CALLS} calls of each)"
    benchmark.pedantic(run_round, rounds=timing.ROUNDS, warmup_rounds=2)
    medians = {f"{name}_us": statistics.median(rounds[-timing.ROUNDS :]) for name, rounds in reversed(times.items())}
    benchmark.extra_info.update(medians)
    summary.append(f"matmul beside {contender:17} " + ", ".join(f"{name} {us:.0f}" for name, us in medians.items()))
