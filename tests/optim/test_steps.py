"""A step happens whole or not at all, and follows what a program does to the optimizer by hand."""

import gc
import signal
from collections import defaultdict

import pytest
import torch

import opspack
from opspack.runtime import faults
from opspack.tbe import ops
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer
from tests.tbe import plain

pytestmark = pytest.mark.filterwarnings("ignore:.*into a dense tensor")


def two_modules(device, **options):
    modules = [plain.build([(9, 4)], device), plain.build([(8, 4)], device)]
    optimizer = opspack.optim.Adagrad([{"params": module.parameters()} for module in modules], **options)
    for module in modules:
        module(*plain.draw([8], 1, 0, device, lengths=[[3]])).sum().backward()
    return modules, optimizer, [module.weight.detach().clone() for module in modules]


def changed(modules, before):
    return [not torch.equal(module.table("t0").flatten(), old) for module, old in zip(modules, before, strict=True)]


def test_a_step_that_raises_has_changed_nothing(device):
    modules, optimizer, before = two_modules(device)
    weight = modules[1].weight
    whole, weight.data = weight.data, weight.data.repeat(2)[::2]
    with pytest.raises(ValueError, match="weight must be contiguous"):
        optimizer.step()
    weight.data = whole
    assert changed(modules, before) == [False, False] and optimizer.state[modules[0].weight]["step"] == 0
    optimizer.step()
    assert changed(modules, before) == [True, True]


def test_ctrl_c_takes_effect_after_the_step(device, monkeypatch):
    modules, optimizer, before = two_modules(device)
    tracker, update = opspack.RowTracker(modules[0]), ops.update_

    def interrupted(*arguments):
        update(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ops, "update_", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            optimizer.step()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, handler)
    assert changed(modules, before) == [True, True] and tracker.take()
    assert not faults.postponed()._is_owned()


def bad_batch():
    indices, offsets = (tensor.cuda() for tensor in programs.draw_batch(0))
    return indices.index_fill(0, torch.tensor([0], device="cuda"), 99), offsets


@pytest.mark.gpu
def test_a_bad_id_leaves_a_scaler_usable():
    ours = Trainer.of_opspack("cuda", "device", "SGD", True)
    loss = ours.loss(HEADS["alone"], bad_batch())
    torch.cuda.synchronize()
    loss.backward()
    ours.step(clip=True)
    with pytest.raises(IndexError, match="99"):
        ours.backward(HEADS["alone"], ours.batch(1))
    ours.backward(HEADS["alone"], ours.batch(1))
    ours.step(clip=True)
    assert ours.optimizer.state[ours.model.tables.weight]["step"] == 2


@pytest.mark.gpu
def test_a_bad_id_is_a_warning_where_no_call_can_raise_it():
    ours, batch = Trainer.of_opspack("cuda", "device", "SGD", True), bad_batch()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.backward(HEADS["alone"], batch)
    with pytest.warns(RuntimeWarning, match=r"99.*opspack.check\(\)"):
        for _ in range(9):
            graph.replay()
            ours.step()


@pytest.mark.gpu
def test_a_bad_id_leaves_a_function_with_cuda_graphs_usable():
    ours, errors = Trainer.of_opspack("cuda", "device", "SGD", False), 0
    head = torch.compile(HEADS["two lookups"], mode="reduce-overhead")
    for batch in bad_batch(), *map(ours.batch, range(4)):
        ours.optimizer.zero_grad()
        ours.backward(head, batch)
        torch.cuda.synchronize()
        try:
            ours.optimizer.step()
        except IndexError:
            errors += 1
    assert errors == 1 and ours.optimizer.state[ours.model.tables.weight]["step"] == 4


@pytest.mark.gpu
def test_a_new_rate_waits_for_a_step_on_another_stream():
    ours = Trainer.of_opspack("cuda", "device", "SGD", False)
    dense, side = Trainer.plain(ours, "SGD", False), torch.cuda.Stream()
    for trainer in ours, dense:
        for rate in 0.5, 0.25:
            trainer.backward(HEADS["alone"], trainer.batch(0))
            torch.cuda.synchronize()
            with torch.cuda.stream(side):
                torch.cuda._sleep(100_000_000)
                trainer.step()
            trainer.optimizer.param_groups[0]["lr"] = rate
            torch.cuda.synchronize()
    programs.assert_same(ours, dense)


def test_the_dict_of_a_group_stays_live(device):
    module = plain.build([(2, 1)], device)
    module.table("t0").zero_()
    optimizer = opspack.optim.SGD([group := {"params": module.parameters()}], lr=1)
    group["lr"] = 4
    assert optimizer.param_groups[0]["lr"] == 4
    module(*plain.draw([1], 1, 0, device, lengths=[[1]])).sum().backward()
    optimizer.step()
    optimizer.param_groups[0]["lr"] = 2
    optimizer.step()
    assert group["lr"] == 2 and module.table("t0")[0] == -6


def test_a_parameter_appended_to_a_group_trains():
    _, optimizer, _ = two_modules("cpu", lr=1)
    late = torch.nn.Parameter(torch.zeros(2))
    optimizer.param_groups[0]["params"].append(late)
    late.sum().backward()
    optimizer.step()
    assert late.tolist() == [-1, -1]


@pytest.mark.parametrize("option", [{"amsgrad": True}, {"maximize": True}, {"nesterov": True}], ids=str)
def test_an_option_of_torchs_that_does_not_apply_is_refused(option):
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        opspack.optim.Adam([{"params": plain.build([(2, 1)]).parameters(), **option}])
    modules, optimizer, before = two_modules("cpu")
    optimizer.param_groups[1].update(option)
    with pytest.raises(NotImplementedError, match=next(iter(option))):
        optimizer.step()
    assert changed(modules, before) == [False, False]


def test_a_view_of_one_table_is_refused():
    module = plain.build([(2, 1), (3, 1)])
    with pytest.raises(ValueError, match=r"give the optimizer the module's parameters\(\)"):
        opspack.optim.SGD([module.table("t1")])


RESETS = {
    "a new dict": lambda optimizer: setattr(optimizer, "state", defaultdict(dict)),
    "__setstate__": lambda optimizer: optimizer.__setstate__({"state": defaultdict(dict)}),
    "clear": lambda optimizer: optimizer.state.clear(),
    "clear each": lambda optimizer: [entry.clear() for entry in optimizer.state.values()],
    "zero in place": lambda optimizer: [t.zero_() for entry in optimizer.state.values() for t in entry.values()],
    "assign each": lambda optimizer: optimizer.state.update(
        {key: {name: value * 0 for name, value in entry.items()} for key, entry in optimizer.state.items()}
    ),
}


@pytest.mark.parametrize("location", programs.LOCATIONS)
@pytest.mark.parametrize("reset", RESETS)
def test_resetting_the_state_by_hand(device, reset, location):
    ours = Trainer.of_opspack(device, location, "Adagrad", False)
    dense = Trainer.plain(ours, "Adagrad", False)
    for side, how in (ours, reset), (dense, "zero in place"):
        for seed in range(3):
            side.backward(HEADS["cat"], side.batch(seed))
            side.step()
            if seed == 1:
                RESETS[how](side.optimizer)
    programs.assert_same(ours, dense)


def test_a_parameter_that_became_tables_after_its_optimizer_was_made_is_refused():
    module = plain.build([(2, 4)])
    optimizer = opspack.optim.RowwiseAdagrad([weight := torch.nn.Parameter(torch.zeros(8))])
    module.weight = weight
    module(*plain.draw([1], 1, 0, lengths=[[1]])).sum().backward()
    with pytest.raises(NotImplementedError, match="make the optimizer afterwards"):
        optimizer.step()
    assert not weight.any()


def test_a_gradient_of_zeros_counts_as_a_step():
    modules, optimizer, before = two_modules("cpu")
    optimizer.zero_grad(set_to_none=False)
    optimizer.step()
    assert changed(modules, before) == [False, False] and optimizer.state[modules[0].weight]["step"] == 1


def test_a_stock_optimizer_takes_over_from_one_that_updated_in_backward():
    module = plain.build([(2, 1)])
    module.table("t0").zero_()
    optimizer = opspack.optim.SGD(module.parameters(), in_backward=True)
    optimizer = torch.optim.SGD(module.parameters(), lr=1)
    gc.collect()
    module(*plain.draw([1], 1, 0, lengths=[[1]])).sum().backward()
    optimizer.step()
    assert module.table("t0")[0] == -1


def test_a_programs_own_entry_in_the_state_is_replaced_and_not_written_to():
    modules, optimizer, _ = two_modules("cpu")
    first, second = torch.zeros(2), torch.ones(2)
    for value in first, second:
        optimizer.state[modules[0].weight]["saved"] = value
        optimizer.step()
    assert optimizer.state[modules[0].weight]["saved"] is second and not first.any()


@pytest.mark.parametrize("forgets", [False, True])
def test_a_parameter_taken_out_of_its_group_is_not_saved(forgets):
    modules, optimizer, _ = two_modules("cpu")
    optimizer.step()
    del optimizer.param_groups[0]
    if forgets:
        del optimizer.state[modules[0].weight]
    fresh = opspack.optim.Adagrad(modules[1].parameters())
    fresh.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(list(fresh.state.values()), [optimizer.state[modules[1].weight]])


@pytest.mark.parametrize("rule", ["Adagrad", "RowwiseAdagrad"])
def test_a_parameter_that_has_changed_shape_stops_the_whole_step(rule):
    first, second = (torch.nn.Parameter(torch.zeros(2, 2)) for _ in range(2))
    optimizer = getattr(opspack.optim, rule)([first, second])
    second.data = torch.zeros(3, 2)
    (first.sum() + second.sum()).backward()
    with pytest.raises(ValueError, match=r"now has the shape \[3, 2\]"):
        optimizer.step()
    assert not first.any()


@pytest.mark.parametrize("kept", [4, 2])
def test_state_that_is_handed_to_a_new_parameter(kept):
    results = []
    for optimizers in opspack.optim, torch.optim:
        optimizer = optimizers.Adagrad([old := torch.nn.Parameter(torch.ones(4))])
        old.sum().backward()
        optimizer.step()
        new = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(old.detach()[:kept].clone())
        entry = optimizer.state[new] = optimizer.state.pop(old)
        entry["sum"] = entry["sum"][:kept] * 3
        new.sum().backward()
        optimizer.step()
        results.append(new)
    torch.testing.assert_close(*results)


def test_a_group_that_is_added_again_keeps_its_state():
    modules, optimizer, _ = two_modules("cpu")
    optimizer.step()
    optimizer.add_param_group(optimizer.param_groups.pop())
    optimizer.step()
    assert [optimizer.state[module.weight]["step"] for module in modules] == [2, 2]


def test_tables_taken_out_of_an_optimizer_that_updates_in_backward_keep_their_gradient():
    module = plain.build([(2, 1)])
    optimizer = opspack.optim.SGD(module.parameters(), in_backward=True)
    optimizer.param_groups[0]["params"].clear()
    module(*plain.draw([1], 1, 0, lengths=[[1]])).sum().backward()
    assert module.weight.grad.tolist()[:2] == [1, 0]


def test_ctrl_c_in_an_update_in_backward_leaves_no_gradient_to_apply_twice(monkeypatch):
    module = plain.build([(2, 1)])
    optimizer = opspack.optim.SGD(module.parameters(), in_backward=True)
    monkeypatch.setattr(ops, "update_", lambda *_: signal.raise_signal(signal.SIGINT))
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            module(*plain.draw([1], 1, 0, lengths=[[1]])).sum().backward()
    finally:
        signal.signal(signal.SIGINT, handler)
    assert optimizer.param_groups[0]["params"][0].grad is None
