"""`Combined`, against one stock optimizer on a plain model."""

import copy
import io
import pickle
from collections import defaultdict

import pytest
import torch
from torch.optim import lr_scheduler

import opspack
from opspack.optim import Combined
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer

OPTIONS = {"lr": 0.125, "eps": 0.5}
DENSE = {
    "plain": lambda params: torch.optim.Adagrad(params, **OPTIONS),
    "ours": lambda params: opspack.optim.Adagrad(params, **OPTIONS),
}


def start(device="cpu", dense=DENSE["plain"], scaled=False, **options):
    ours = Trainer.of_opspack(device, "device", "Adagrad", scaled)
    tables = opspack.optim.Adagrad(ours.model.tables.parameters(), **OPTIONS, **options)
    ours.optimizer = Combined(tables, dense([ours.model.position, ours.model.first]))
    return ours, Trainer.plain(ours, "Adagrad", scaled)


def train(trainer, *seeds, factor=1.0, clip=False):
    for seed in seeds:
        trainer.optimizer.zero_grad()
        (trainer.loss(HEADS["same shape"], trainer.batch(seed)) * factor).backward()
        trainer.step(clip)
    return trainer


def snapshot(trainer):
    saved = copy.deepcopy(trainer.optimizer.state_dict())
    return [value.clone() for value in trainer.values()], saved["state"], [g["lr"] for g in saved["param_groups"]]


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize("dense", DENSE)
def test_a_scheduler_reaches_every_member_also_after_a_load(device, dense):
    for trainer in (pair := start(device, DENSE[dense])):
        scheduler = lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
        for seed in range(3):
            train(trainer, seed)
            trainer.optimizer.load_state_dict(trainer.optimizer.state_dict())
            scheduler.step()
    programs.assert_same(*pair)


def test_a_scheduler_cycles_only_an_option_that_all_members_have():
    first, second = ([torch.nn.Parameter(torch.ones(1))] for _ in range(2))
    lr_scheduler.OneCycleLR(both := Combined(opspack.optim.Adam(first), torch.optim.AdamW(second)), 0.1, 10)
    assert [group["betas"][0] for group in both.param_groups] == [0.95, 0.95]
    with pytest.raises(ValueError, match="must support momentum"):
        lr_scheduler.OneCycleLR(Combined(opspack.optim.Adam(first), torch.optim.SGD(second)), 0.1, 10)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("kinds", [["fused"], ["plain"], ["fused", "plain"]], ids="+".join)
def test_a_scaler_unscales_once_and_skips_all_members_together(device, kinds, clip):
    ours, plain = start(device, scaled=True)
    tables, results = ours.optimizer.optimizers[0], []
    for trainer in ours, plain:
        model, rest = trainer.model, [[trainer.model.position], [trainer.model.first]]
        fused = [trainer is ours and kind == "fused" for kind in (kinds[0], kinds[-1])]
        others = [torch.optim.Adam(own, fused=flag, **OPTIONS) for own, flag in zip(rest, fused, strict=True)]
        trainer.optimizer = Combined(tables if trainer is ours else DENSE["plain"]([model.tables.weight]), *others)
        for seed, factor in enumerate([1, torch.inf, 1]):
            trainer.optimizer.zero_grad()
            overflow = trainer.scaler.scale(model.first.sum() * factor)  # In one member alone.
            (trainer.loss(HEADS["same shape"], trainer.batch(seed)) + overflow).backward()
            trainer.step(clip)
        results.append(trainer.scaler.get_scale())
    programs.assert_same(ours, plain)
    assert results == [2, 2] and [int(entry["step"]) for entry in ours.optimizer.state.values()] == [2, 2, 2]


def test_a_scaler_is_refused_beside_updates_in_backward():
    ours, _ = start(scaled=True, in_backward=True)
    before = ours.model.position.detach().clone()
    with pytest.raises(RuntimeError, match="use in_backward=False with a GradScaler"):
        train(ours, 0)
    assert torch.equal(ours.model.position, before)


def test_a_closure_runs_once_and_hooks_run():
    (ours, plain), seen = start(), []
    both = ours.optimizer
    for name, optimizer in zip(("all", "tables", "dense"), (both, *both.optimizers), strict=True):
        optimizer.register_step_post_hook(lambda *_, name=name: seen.append(name))
    both.register_step_pre_hook(lambda *_: seen.append("before"))

    def closure():
        seen.append("closure")
        ours.backward(HEADS["same shape"], ours.batch(0))
        return 7

    with torch.no_grad():
        assert both.step(closure=closure) == 7
    assert seen == ["before", "closure", "dense", "tables", "all"]
    programs.assert_same(ours, train(plain, 0))


@pytest.mark.parametrize("culprit", ["tables", "dense"])
def test_a_step_that_raises_has_changed_nothing(culprit):
    ours, _ = start(dense=torch.optim.Adam)
    before, (tables, _) = [value.clone() for value in ours.values()], ours.optimizer.optimizers
    ours.backward(HEADS["same shape"], ours.batch(0))
    if culprit == "tables":
        tables.param_groups[0]["amsgrad"] = True
    else:
        ours.model.position.grad = ours.model.position.grad.to_sparse()
    with pytest.raises(RuntimeError, match=r"amsgrad|sparse"):
        ours.step()
    assert_equal(ours.values(), before)


@pytest.mark.parametrize("dense", DENSE)
@pytest.mark.parametrize("way", ["state dict", "pickle", "deepcopy"])
def test_resume_bit_for_bit(device, dense, way):
    unbroken, resumed = (start(device, DENSE[dense])[0] for _ in range(2))
    train(unbroken, 0, 1).optimizer.param_groups[1]["lr"] = 0.5
    whole = unbroken.model, unbroken.optimizer
    if way == "state dict":
        torch.save([own.state_dict() for own in whole], file := io.BytesIO())
        file.seek(0)
        for own, saved in zip((resumed.model, resumed.optimizer), torch.load(file, "cpu"), strict=True):
            own.load_state_dict(saved)
    else:
        resumed.model, resumed.optimizer = (
            pickle.loads(pickle.dumps(whole)) if way == "pickle" else copy.deepcopy(whole)
        )
    assert_equal(snapshot(train(resumed, 2)), snapshot(train(unbroken, 2)))


def _refuse(*_):
    raise ValueError("refused")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("culprit", ["tables", "dense", "groups"])
def test_a_load_that_raises_changes_nothing(culprit, reverse):
    source, target = start()[0], start()[0]
    members = target.optimizer.optimizers
    for trainer in (source, target) if reverse else ():
        trainer.optimizer = Combined(*reversed(trainer.optimizer.optimizers))
    saved, before = train(source, 0, 1).optimizer.state_dict(), snapshot(train(target, 2))
    for group in saved["param_groups"]:
        group["lr"] = 9.0
    if culprit == "tables":
        saved["state"][2 if reverse else 0]["tables.t1.sum"] = torch.zeros(1)
    elif culprit == "dense":
        members[1].register_load_state_dict_post_hook(_refuse)
    else:
        del saved["param_groups"][1]
    with pytest.raises(ValueError, match=r"must be a tensor of shape|refused|has groups of"):
        target.optimizer.load_state_dict(saved)
    assert_equal(snapshot(target), before)


def test_state_dict_hooks_and_what_members_add():
    both, seen = start()[0].optimizer, []
    dense = both.optimizers[1]
    dense.state["count"] = 5
    dense.register_state_dict_post_hook(lambda _, saved: {**saved, "note": "member"})
    dense.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["note"]))
    both.register_state_dict_pre_hook(lambda _: seen.append("saving"))
    both.register_state_dict_post_hook(lambda _, saved: {**saved, "note": "all"})
    both.register_load_state_dict_pre_hook(lambda _, saved: seen.append(saved["note"]))
    both.register_load_state_dict_post_hook(lambda _: seen.append("loaded"))
    saved = both.state_dict()
    del dense.state["count"]
    both.load_state_dict(saved)
    assert seen == ["saving", "all", "member", "loaded"] and dense.state["count"] == 5
    assert [group["params"] for group in saved["param_groups"]] == [[0], [1, 2]]


@pytest.mark.parametrize("reset", ["clear", "assign", "__setstate__"])
def test_state_and_groups_are_the_members_own(reset):
    ours, _ = start(dense=torch.optim.Adam)
    both, (tables, dense) = ours.optimizer, ours.optimizer.optimizers
    assert both.state.get(ours.model.first) is None and not dense.state
    train(ours, 0, 1)
    assert both.state[ours.model.position] is dense.state[ours.model.position] and len(both.state) == 2
    if reset == "clear":
        both.state.clear()
    elif reset == "assign":
        both.state = defaultdict(dict)
    else:
        both.__setstate__({"state": defaultdict(dict)})
    both.param_groups = [{**group, "lr": 0.25} for group in copy.copy(both.param_groups)]
    assert [int(entry["step"]) for entry in train(ours, 2).optimizer.state.values()] == [1, 1]
    assert tables.param_groups[0]["lr"] == dense.param_groups[0]["lr"] == 0.25
    dense.add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    assert len(both.param_groups) == 3
    for change in both.add_param_group, both.param_groups.append:
        with pytest.raises(NotImplementedError, match=r"one of its \.optimizers"):
            change({"params": []})


def test_options_of_tables_reach_their_member():
    module = opspack.TableBatchedEmbedding([opspack.Table("a", 1, 1, init=torch.nn.init.zeros_, lr_scale=3)])
    module(torch.tensor([0]), torch.tensor([0, 1])).sum().backward()
    with pytest.raises(NotImplementedError, match="would ignore lr_scale"):
        Combined(torch.optim.SGD(module.parameters())).step()
    Combined(opspack.optim.SGD(module.parameters(), lr=1)).step()
    assert module.table("a").item() == -3


def test_bad_members():
    one = torch.optim.SGD(params := [torch.nn.Parameter(torch.ones(3))])
    for members, error, message in [
        ((), ValueError, "at least one"),
        (([one],), TypeError, r"optimizers\[0\] must be an Optimizer, got list"),
        ((Combined(one),), TypeError, r"\*combined.optimizers"),
        ((torch.optim.LBFGS(params),), TypeError, "needs a closure"),
        ((one, opspack.optim.SGD(params)), ValueError, r"share a parameter of shape \[3\]"),
    ]:
        with pytest.raises(error, match=message):
            Combined(*members)
