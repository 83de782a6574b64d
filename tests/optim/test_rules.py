"""Each optimizer against its formula, on every backend."""

import pytest
import torch

import opspack
from tests.optim.plain import Twin
from tests.tbe import plain

# Adaptive rules divide by the gradient's size. A large eps keeps a gradient near 0 from magnifying fp32 error.
RULES = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"weight_decay": 0.1, "momentum": 0.8}),
    ("Adagrad", {"weight_decay": 0.1, "eps": 0.1, "initial_accumulator_value": 0.5}),
    ("RowwiseAdagrad", {"eps": 0.1, "initial_accumulator_value": 2.0}),
    ("RowwiseAdagrad", {"weight_decay": 0.1, "eps": 0.1}),
    ("RowwiseAdagrad", {"weight_decay": 0.1, "eps": 0.1, "decoupled_weight_decay": True}),
    ("Adam", {"weight_decay": 0.1, "eps": 0.1, "betas": (0.8, 0.9)}),
    ("PartialRowwiseAdam", {"weight_decay": 0.1, "eps": 0.1}),
    ("RowwiseAdagrad", {"weight_decay": 0.1, "eps": 0.1, "max_norm": 2.0}),
    ("LAMB", {"weight_decay": 0.1, "eps": 0.1}),
    ("PartialRowwiseLAMB", {"weight_decay": 0.1, "eps": 0.1}),
    ("LARS", {"weight_decay": 0.1, "momentum": 0.8, "eta": 0.5}),
]
MIXED = [(7, 1), (300, 6), (50, 4), (2000, 128), (9, 260), (1, 24)]


def train(module, name, options, batches, **more):
    optimizer = getattr(opspack.optim, name)(module.parameters(), lr=0.05, **options, **more)
    twin = Twin(module, name, lr=0.05, **options)
    for batch in batches:
        output = module(*batch)
        grad = torch.randn_like(output)
        output.backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        twin(*batch).backward(grad.double())
        twin.step()
    twin.check(optimizer)


@pytest.mark.parametrize(("name", "options"), RULES)
def test_tables_follow_the_formula(backend, name, options):
    features = [3, 0, 1, 2, 3, 4, 5, 1]
    module = plain.build(MIXED, backend, feature_table_map=features)
    train(module, name, options, [plain.draw([MIXED[t][0] for t in features], 23, 6, backend) for _ in range(3)])


@pytest.mark.parametrize("dim", [4, 40, 256, 1028, 16384])
def test_hot_rows_of_any_width(backend, dim):
    module = plain.build([(3, dim), (1, dim)], backend)
    train(module, "RowwiseAdagrad", {"eps": 0.1}, [plain.draw([3, 1], 2 + 12_000 // (dim + 20), 30, backend)])


@pytest.mark.parametrize("name", ["LAMB", "PartialRowwiseLAMB", "LARS"])
def test_rows_of_zeros_start_to_move(backend, name):
    module = plain.build(MIXED, backend)
    module.weight.detach().zero_()
    optimizer = getattr(opspack.optim, name)(module.parameters(), lr=0.1)
    module(*plain.draw([1] * len(MIXED), 2, 0, backend, [[1, 0]] * len(MIXED))).sum().backward()
    optimizer.step()
    step = 1e-4 if name == "LARS" else 0.1
    for table in module.tables:
        torch.testing.assert_close(module.table(table.name)[0].cpu(), torch.full((table.dim,), -step))


def test_max_gradient_clamps_each_unscaled_output_gradient(device):
    module = plain.build([(5, 8)], device)
    optimizer, twin = opspack.optim.SGD(module.parameters(), lr=0.1, max_gradient=0.5), Twin(module, "SGD", lr=0.1)
    scaler = torch.amp.GradScaler(device)
    for _ in range(2):
        batch, grad = plain.draw([5], 9, 4, device), torch.randn(9, 8, device=device)
        scaler.scale((module(*batch) * grad).sum()).backward()
        twin(*batch).backward(grad.double().clamp(-0.5, 0.5))
    scaler.unscale_(optimizer)
    torch.nn.utils.clip_grad_norm_(module.parameters(), 1e6)
    scaler.step(optimizer)
    twin.step()
    twin.check()


def test_weighted_mean(backend):
    module = plain.build(MIXED, backend, pooling="mean")
    indices, offsets = plain.draw([rows for rows, _ in MIXED], 23, 6, backend)
    train(module, "RowwiseAdagrad", {"eps": 0.1}, [(indices, offsets, torch.randn(len(indices), device=backend))])


def test_no_pooling(backend):
    module = plain.build([(40, 64), (3, 64)], backend, pooling="none")
    train(module, "RowwiseAdagrad", {"eps": 0.1}, [plain.draw([40, 3], 9, 30, backend)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("stochastic", [False, True])
def test_16_bit_tables_are_within_one_rounding(backend, dtype, stochastic):
    module = plain.build([(90, 8), (30, 64), (5, 264)], backend, dtype=dtype)
    batches = [plain.draw([90, 30, 5], 23, 6, backend)]
    train(module, "RowwiseAdagrad", {"eps": 0.1}, batches, stochastic_rounding=stochastic)


@pytest.mark.parametrize(
    ("dtype", "start", "change"),
    [(torch.float16, 1.0, 2.0**-14), (torch.float16, -(2.0**-20), 2.0**-27), (torch.bfloat16, -3.0, -(2.0**-10))],
    ids=["fp16", "fp16 subnormal", "bf16"],
)
def test_stochastic_rounding_has_no_bias(backend, dtype, start, change):
    """Each step is far below the tables' precision, so rounding to nearest loses it."""
    steps, ids, moved = 8, torch.arange(512, device=backend), {}
    for stochastic in False, True:
        module = plain.build([(512, 64)], backend, dtype=dtype)
        module.table("t0").fill_(start)
        optimizer = opspack.optim.SGD(module.parameters(), lr=abs(change), stochastic_rounding=stochastic)
        for _ in range(steps):
            output = module(ids, torch.arange(513, device=backend))
            output.backward(torch.full_like(output, -change / abs(change)))
            optimizer.step()
            optimizer.zero_grad()
        moved[stochastic] = (module.table("t0").double() - start) / (steps * change)
    assert not moved[False].any()
    # An element's standard deviation is under 1.5, so each bound is over 5 standard errors.
    assert abs(moved[True].mean() - 1) < 0.045
    assert (moved[True].mean(0) - 1).abs().max() < 0.35
    assert moved[True].mean(1).std() < 0.25, "a row's elements must be rounded independently"


def test_stochastic_rounding_keeps_exact_and_special_values(backend):
    module = plain.build([(1, 64)], backend, dtype=torch.float16)
    values = torch.tensor([torch.inf, -torch.inf, torch.nan, 65504, 0, 2.0**-24, 1, -1]).repeat(1, 8).half().to(backend)
    module.table("t0").zero_()
    module(*plain.draw([1], 1, 0, backend, [[1]])).backward(-values)
    opspack.optim.SGD(module.parameters(), lr=1).step()
    torch.testing.assert_close(module.table("t0"), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ("SGD", torch.optim.SGD, {"weight_decay": 0.01}),
        ("SGD", torch.optim.SGD, {"weight_decay": 0.01, "momentum": 0.9}),
        ("Adagrad", torch.optim.Adagrad, {"weight_decay": 0.01}),
        ("Adagrad", torch.optim.Adagrad, {"initial_accumulator_value": 30.0}),
        ("Adam", torch.optim.AdamW, {"weight_decay": 0.01}),
        ("AdamW", torch.optim.AdamW, {}),
    ],
)
def test_equals_torch_optim_when_every_row_is_used(device, name, stock, options):
    module = plain.build([(6, 8)], device)
    bag = torch.nn.EmbeddingBag.from_pretrained(module.table("t0").clone(), freeze=False, mode="sum")
    options = {"lr": 0.1, **options}
    optimizers = getattr(opspack.optim, name)(module.parameters(), **options), stock(bag.parameters(), **options)
    indices, offsets = torch.arange(6, device=device), torch.tensor([0, 2, 6], device=device)
    for _ in range(4):
        for output, optimizer in zip((module(indices, offsets), bag(indices, offsets[:-1])), optimizers, strict=True):
            (output - 5).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(module.table("t0"), bag.weight.detach())


def test_runs_repeat_bit_for_bit(device):
    def run(seed, threads):
        torch.manual_seed(0)
        module = plain.build([(5, 64), (3000, 8), (40, 264)], device, dtype=torch.float16)
        batch = plain.draw([5, 3000, 40], 2000, 20, device)
        grad = torch.randn(2000, 336, device=device).half()
        torch.manual_seed(seed)
        optimizer = opspack.optim.RowwiseAdagrad(module.parameters(), lr=0.1)
        torch.set_num_threads(threads)
        for _ in range(3):
            output = module(*batch)
            output.backward(grad)
            optimizer.step()
            optimizer.zero_grad()
        return torch.cat([output.detach().flatten(), module.weight.detach()])

    threads = torch.get_num_threads()
    try:
        first = run(1, 1)
        assert all(torch.equal(first, run(1, count)) for count in (1, 2, 3))
        assert not torch.equal(first, run(2, 1))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("options", [{"lr": -1}, {"lr": float("nan")}, {"lr": "0.1"}, {"eps": -1}, {"betas": (0.9, 1)}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be .* got"):
        opspack.optim.Adam(plain.build([(2, 4)]).parameters(), **options)
