"""The recorder and the runner, on small launchers of their own. `tests/differential` has every op by plan."""

import os
import random
import subprocess
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import opspack
from opspack.runtime import integers
from opspack.runtime.plans import recorder, runner, tape
from opspack.runtime.plans.recorder import planned
from tests.tbe import plain


@pytest.fixture(autouse=True)
def _loaded():
    runner.load()
    recorder.oversights.clear()


def counted(launcher):
    """The planned launcher, and a list that grows whenever its Python runs on real tensors."""
    calls = []

    def spy(*arguments):
        if tape.current.tape is None:
            calls.append(arguments)
        return launcher(*arguments)

    return planned(spy), calls


FORMULAS = {
    "sum": lambda a, b: a + b - 7,
    "product": lambda a, b: -a * b,
    "quotient": lambda a, b: a // b,
    "remainder": lambda a, b: a % b,
    "ceiling": integers.ceil_div,
    "extremes": lambda a, b: integers.minimum(a, b, 5) - integers.maximum(a, b),
    "gcd": integers.gcd,
    "bits": lambda a, b: (a | 3) & b,
    "shifts": lambda a, b: (a << b % 70) + (a >> b % 70),
    "bit length": lambda a, b: a.bit_length(),
    "scaled": lambda a, b: integers.scaled(a, 0.3),
    "branches": lambda a, b: 1 if a < b else 2 if a == b else 3 if a >= 2 * b else 4,
}
numbers = st.integers(-9, 9) | st.integers(-(2**63), 2**63 - 1) | st.sampled_from([-(2**63), 2**63, 2**31])


@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_is_pythons(name):
    def digits(like, a, b):
        value = FORMULAS[name](a, b)
        return like.new_full((1,), value % 2**40), like.new_full((1,), (value >> 40) % 2**40)

    launcher, calls = counted(digits)
    like = torch.zeros(1, dtype=torch.int64)

    @settings(max_examples=200)
    @given(numbers, numbers)
    def check(a, b):
        if b == 0 and name in ("quotient", "remainder", "ceiling"):
            with pytest.raises(ZeroDivisionError):
                launcher(like, a, b)
        else:
            assert launcher(like, a, b) == digits(like, a, b)

    launcher(like, 5, 3)
    assert launcher(like, 5, 3) == digits(like, 5, 3) and len(calls) == 1
    check()
    assert not recorder.oversights


def test_one_plan_serves_all_sizes_and_strides():
    launcher, calls = counted(lambda x: [x.new_empty(x.shape).copy_(x), x.new_zeros(x.shape[0] + 1, 2)])
    for rows in range(2, 30):
        x = torch.randn(rows, 12)[1:, 1 :: 2 + rows % 3]
        copy, zeros = result = launcher(x)
        assert type(result) is list and torch.equal(copy, x) and torch.equal(zeros, torch.zeros(rows, 2))
    assert len(calls) == 1


@pytest.mark.parametrize(
    "launcher",
    [
        lambda x: x.new_zeros(len(x)),
        lambda x: x.new_zeros(sum(range(x.shape[0]))),
        lambda x: x + 1,
        lambda x: x.new_empty(1).copy_(torch.ones(1)),
        lambda x: x.new_full((1,), torch.ones(1).data_ptr() * 0),
        lambda x: x.narrow(0, 0, 1),
    ],
    ids=["len", "range", "a torch op", "a real tensor", "a real address", "a view as the result"],
)
def test_what_no_plan_can_hold_runs_directly_and_is_recorded_once(launcher):
    spied, calls = counted(launcher)
    for size in 3, 4, 5:
        recorder.oversights.clear()
        assert torch.equal(spied(torch.ones(size)), launcher(torch.ones(size)))
        assert bool(recorder.oversights) == (size == 3)
    assert len(calls) == 3


def test_a_refusal_holds_only_on_its_own_branch():
    def launcher(x):
        if x.shape[0] > 10:
            tape.refuse("large")
        return x.new_zeros(x.shape)

    spied, calls = counted(launcher)
    for size in 20, 2, 21, 3:
        assert spied(torch.ones(size)).shape == (size,)
    assert [len(x) for (x,) in calls] == [20, 2, 21] and not recorder.oversights


def test_the_plans_of_a_signature_are_bounded():
    launcher, calls = counted(lambda x: x.new_zeros(integers.pin(x.shape[0])))
    for size in [*range(2, 102)] * 2:
        assert len(launcher(torch.ones(size))) == size
    assert len(calls) == 200 - 64


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "odd",
    [torch._neg_view, lambda x: x.as_subclass(Subclass), torch.Tensor.to_sparse, lambda x: x.to("meta")],
    ids=["negated view", "subclass", "sparse", "meta"],
)
def test_an_unusual_tensor_takes_no_plan(odd):
    launcher, calls = counted(lambda x: None)
    for x in torch.ones(2), odd(torch.ones(2)), odd(torch.ones(2)), torch.ones(2):
        launcher(x)
    assert len(calls) == 3


def test_each_static_argument_has_its_own_plan():
    values = [None, True, False, 0.0, -0.0, "a", "b", torch.int32, [], [None], [[None]], [[], None]]
    launcher = planned(lambda x, value: x.new_full((1,), [repr(own) for own in values].index(repr(value))))
    for number, value in [*enumerate(values)] * 2:
        assert launcher(torch.ones(1), value) == number


def test_the_thread_count_is_not_frozen():
    launcher, before = planned(lambda x: x.new_full((1,), integers.threads())), torch.get_num_threads()
    try:
        for count in 1, 2, 3:
            torch.set_num_threads(count)
            assert launcher(torch.ones(1)) == count
    finally:
        torch.set_num_threads(before)


def test_a_failed_allocation_raises_torchs_error():
    launcher = planned(lambda x, size: x.new_empty(size))
    launcher(torch.ones(1), 4)
    with pytest.raises(RuntimeError, match="allocate"):
        launcher(torch.ones(1), 2**58)


def test_a_damaged_plan_is_not_taken(monkeypatch):
    """The plans are not run: only their numbers, and not their addresses, can be checked."""
    plans, x, rng = [], torch.ones(3, 2)[:, :1], random.Random(0)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "add", lambda table, arguments, plan: plans.append(plan))
        launcher = planned(lambda x: x.contiguous())
        launcher(x)
    for end in range(0, len(plans[0]), 8):
        with pytest.raises(RuntimeError, match="cannot read a plan"):
            runner.add(launcher.table, (x,), plans[0][:end])
    with pytest.raises(RuntimeError, match="cannot read a plan"):
        runner.add(launcher.table, (x, 1), plans[0])
    refused = 0
    for _ in range(300):
        words = array("q", plans[0])
        words[rng.randrange(len(words))] = rng.choice([-1, 4096, 2**40])
        try:
            runner.add(launcher.table, (x,), words.tobytes())
        except RuntimeError:
            refused += 1
    assert refused > 200


def test_threads_record_run_and_forget_at_once(device):
    def work(seed):
        generator = torch.Generator().manual_seed(seed)
        for _ in range(200):
            lengths = torch.randint(9, (int(torch.randint(3000, (), generator=generator)),), generator=generator)
            assert torch.equal(opspack.asynchronous_inclusive_cumsum(lengths.to(device)).cpu(), lengths.cumsum(0))
            if seed == 0:
                runner.forget()
        return seed

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_runs_its_parents_plans():
    launcher, calls = counted(lambda x: x.new_zeros(x.shape))
    launcher(torch.ones(2))
    if (child := os.fork()) == 0:
        os._exit(int(launcher(torch.ones(3)).shape != (3,) or len(calls) != 1))
    assert os.waitpid(child, 0)[1] == 0


def test_a_plan_keeps_no_tensor_and_leaks_no_reference():
    launcher, x = planned(lambda x: (x.new_empty(1), x.new_empty(2))), torch.ones(4)
    for _ in range(3):
        _, result = launcher(x)
    assert (sys.getrefcount(x), sys.getrefcount(result), x._use_count(), result._use_count()) == (2, 2, 1, 1)


def test_a_profiler_sees_each_op_by_name(device):
    module = plain.build([(9, 4)], device)
    optimizer, batch = opspack.optim.SGD(module.parameters()), plain.draw([9], 4, 3, device)
    for _ in range(3):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            module(*batch).sum().backward()
            optimizer.step()
    assert {f"opspack::tbe_{name}" for name in ("lookup", "sort", "update_")} <= {e.name for e in profile.events()}


def test_a_compiled_graph_runs_plans_and_an_exported_one_keeps_the_op(device, monkeypatch):
    module = plain.build([(9, 4)], device).requires_grad_(False)
    run, batches = torch.compile(module, dynamic=True), [plain.draw([9], 0, 0, device, [[2] * n]) for n in (3, 4, 5)]
    assert "opspack.tbe_lookup" in str(torch.export.export(module, batches[0]).run_decompositions().graph)
    run(*batches[0]), run(*batches[1])
    monkeypatch.delattr(opspack.tbe.ops, "meta")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        output = run(*batches[2])
    assert [event.name for event in profile.events() if "opspack" in event.name] == ["opspack_graph::tbe_lookup"]
    plain.assert_close(output, plain.lookup(plain.tables_of(module), *batches[2]))


def test_importing_compiles_no_runner(tmp_path):
    program = "import opspack; from opspack.runtime.plans import runner; assert not runner.is_loaded()"
    subprocess.run([sys.executable, "-c", program], check=True, env={**os.environ, "OPSPACK_CACHE_DIR": str(tmp_path)})
    assert not list(tmp_path.iterdir())
