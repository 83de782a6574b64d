"""`seed`, `momentum` and `initial_accumulator_value`."""

import copy
import pickle

import pytest
import torch

import opspack
from tests.optim import programs
from tests.optim.plain import Twin
from tests.tbe import plain


def step(module, optimizer, *ids):
    device = module.weight.device
    optimizer.zero_grad()
    module(torch.tensor(ids, device=device), torch.tensor([0, len(ids)], device=device)).sum().backward()
    optimizer.step()


def test_the_seed_alone_decides_the_rounding(device):
    start = plain.build([(2, 256)], device, dtype=torch.bfloat16)

    def run(global_seed, **options):
        module = copy.deepcopy(start)
        torch.manual_seed(global_seed)
        optimizer = pickle.loads(pickle.dumps(opspack.optim.SGD([torch.nn.Parameter(torch.ones(1))], **options)))
        optimizer.add_param_group({"params": module.parameters()})
        step(module, optimizer, 0, 1)
        return module.weight.tolist()

    assert run(1, seed=0) == run(2, seed=0) == run(0) != run(0, seed=-7)


@pytest.mark.parametrize("name", sorted(set(opspack.optim.__all__) - {"Combined"}))
def test_every_optimizer_takes_a_seed(name):
    module, make = plain.build([(2, 4)]), getattr(opspack.optim, name)
    assert make(module.parameters(), seed=5).state[module.weight]["seed"] == 5
    with pytest.raises(TypeError, match=r"seed must be an integer.* got 0\.5"):
        make(module.parameters(), seed=0.5)


def test_momentum_waits_while_a_row_is_left_out(device):
    module = plain.build([(2, 1)], device)
    module.table("t0").zero_()
    optimizer, seen = opspack.optim.SGD(module.parameters(), lr=1, momentum=0.5), []
    for row in 0, 1, 1, 0:
        step(module, optimizer, row)
        seen.append(module.table("t0")[0].item())
    assert seen == [-1, -1, -1, -2.5]


def test_momentum_belongs_to_a_group_and_may_be_scheduled():
    results = []
    for optimizers in opspack.optim, torch.optim:
        first, second, third = parameters = [torch.nn.Parameter(torch.ones(2)) for _ in range(3)]
        fixed = optimizers.SGD([{"params": [first], "momentum": 0.5}, {"params": [second]}], lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(cycled := optimizers.SGD([third], momentum=0.9), 0.1, 10)
        for _ in range(4):
            for parameter in parameters:
                parameter.grad = parameter.detach().cos()
            for own in fixed, cycled, scheduler:
                own.step()
        results.append(parameters)
    torch.testing.assert_close(*results)


def test_momentum_that_has_no_state_is_refused():
    module = plain.build([(2, 1)])
    optimizer, before = opspack.optim.SGD(module.parameters()), module.weight.tolist()
    with pytest.raises(ValueError, match=r"has \['tables.t0.momentum_buffer'\] to spare"):
        optimizer.load_state_dict(opspack.optim.SGD(module.parameters(), momentum=0.9).state_dict())
    optimizer.param_groups[0]["momentum"] = 0.9
    with pytest.raises(NotImplementedError, match="make the optimizer with a momentum above 0"):
        step(module, optimizer, 0)
    assert module.weight.tolist() == before


@pytest.mark.parametrize("location", programs.LOCATIONS)
@pytest.mark.parametrize(
    ("name", "options"), [("RowwiseAdagrad", {"initial_accumulator_value": 3.0}), ("SGD", {"momentum": 0.5})]
)
def test_state_starts_and_restarts_right_wherever_it_lies(device, location, name, options):
    module = plain.build([(30, 8)], device, **programs.LOCATIONS[location])
    optimizer = getattr(opspack.optim, name)(module.parameters(), lr=0.1, **options)
    for _ in range(2):
        twin = Twin(module, name, lr=0.1, **options)
        for batch in (plain.draw([30], 4, 3, device) for _ in range(3)):
            optimizer.zero_grad()
            for model, stepper in (module, optimizer), (twin, twin):
                model(*batch).sin().sum().backward()
                stepper.step()
        twin.check(optimizer)
        optimizer.state.clear()


@pytest.mark.parametrize(("name", "option"), [("SGD", "momentum"), ("Adagrad", "initial_accumulator_value")])
def test_an_option_at_0_adds_no_key_that_an_older_checkpoint_lacks(name, option):
    make, parameters = getattr(opspack.optim, name), [torch.nn.Parameter(torch.ones(1))]
    assert option not in make(parameters).state_dict()["param_groups"][0]
    with pytest.raises(ValueError, match=f"{option} must be one number, 0 or more, got -1"):
        make(parameters, **{option: -1})
