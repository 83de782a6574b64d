"""For every kind of state: it survives tools that look for tied weights, and a load that raises changes nothing."""

import copy
import io
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from accelerate import Accelerator
from torch import nn

import opspack
from opspack import HostDeviceBufferPair, QuantizedTableBatchedEmbedding, Table, TableBatchedEmbedding
from tests.tbe import plain

TABLES = [Table("a", 5, 8), Table("b", 5, 8), Table("c", 7, 3)]
A, B, C = (f"tables.{table.name}.weight" for table in TABLES)
KINDS = {
    "float": lambda device: TableBatchedEmbedding(TABLES, device=device),
    "cached": lambda device: TableBatchedEmbedding(TABLES, device=device, location="host", cache_rows=4),
    "quantized": lambda device: QuantizedTableBatchedEmbedding.from_float(KINDS["float"](device), "int4"),
    "pair": lambda device: HostDeviceBufferPair.from_tensor(torch.randn(5, 8, device=device)),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


def snapshot(owner):
    return copy.deepcopy(owner.state_dict())


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def last_weight(state):
    return [key for key in state if not key.endswith(("format", "usage"))][-1]


def trained(device, module=None):
    module = module or KINDS["float"](device)
    optimizer = opspack.optim.Adam(module.parameters())
    module(*plain.draw([5, 5, 7], 4, 3, device)).square().sum().backward()
    optimizer.step()
    return optimizer


def test_accelerate(device, tmp_path):
    def build():
        model = nn.ModuleDict({f"{kind}_part": make(device) for kind, make in KINDS.items()})
        accelerator = Accelerator(device_placement=False)
        return accelerator, *accelerator.prepare(model, trained(device, model["float_part"]))

    (saver, model, optimizer), (loader, other_model, other_optimizer) = build(), build()
    saver.save_state(tmp_path)
    assert safetensors.torch.load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    loader.load_state(tmp_path)
    assert_equal(other_model.state_dict(), model.state_dict())
    assert_equal(other_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


@every_kind
def test_safetensors_save_model(device, kind, tmp_path):
    module, other = KINDS[kind](device), KINDS[kind](device)
    with torch.inference_mode():
        safetensors.torch.save_model(module, tmp_path / "file")
    safetensors.torch.load_model(other, tmp_path / "file")
    assert_equal(other.state_dict(), module.state_dict())


@pytest.mark.parametrize("kind", [*KINDS, "optimizer"])
def test_entries_are_live_and_fill_their_storage(device, kind):
    owner = trained(device) if kind == "optimizer" else KINDS[kind](device)

    def entries():
        return owner.state_dict()["state"][0] if kind == "optimizer" else owner.state_dict()

    assert all(entry.untyped_storage().nbytes() == entry.nbytes for entry in entries().values())
    key = last_weight(entries())
    entries()[key].fill_(3)
    assert (entries()[key] == 3).all()


def test_a_tracker_sees_writes_to_an_entry(device):
    module = KINDS["float"](device)
    tracker = opspack.RowTracker(module)
    module.state_dict()[B].fill_(2)
    assert (tracker.take()["b"][1] == 2).all()


def test_an_entry_overlaps_its_table(device):
    module = KINDS["float"](device)
    expected = module.table("b").flip(0)
    opspack.masked_index_put_(module.table("b"), torch.arange(5, device=device).flip(0), module.state_dict()[B])
    assert_equal(module.table("b"), expected)


OUTLIVES = """
import gc, torch, opspack
for move in torch.nn.Module.share_memory, lambda module: module.table("a").share_memory_(), torch.nn.Module.half:
    module = opspack.TableBatchedEmbedding([opspack.Table(name, 1 << 17, 64) for name in "ab"])
    expected, row = module.table("b")[-1].clone(), module.state_dict()["tables.b.weight"][-1]
    gc.collect()
    move(module)
    del module
    gc.collect()
    assert torch.equal(row, expected)
"""


def test_entries_outlive_the_memory_of_their_module():
    """The tables are large enough to be unmapped as they are freed, so a stale entry would crash."""
    assert subprocess.run([sys.executable, "-c", OUTLIVES]).returncode == 0


@pytest.mark.parametrize("kind", ["float", "quantized"])
@pytest.mark.parametrize(
    "share", [lambda m, _: m.share_memory(), lambda _, state: state[B].share_memory_()], ids=["module", "entry"]
)
def test_entries_stay_live_in_shared_memory(kind, share):
    module = KINDS[kind]("cpu")
    share(module, state := module.state_dict())
    module.table("b").fill_(3)
    assert state[B].is_shared() and (state[B] == 3).all() and state[B].untyped_storage().nbytes() == state[B].nbytes
    assert not copy.deepcopy(state)[B].is_shared()


def sum_entries(state, results):
    results.put({key: value.sum().item() for key, value in state.items()})
    state[B].fill_(7)
    state[B].sum().item()  # Waits for a GPU.


def test_entries_reach_another_process(device):
    module = KINDS["float"](device)
    state, context = module.state_dict(), torch.multiprocessing.get_context("spawn")
    for number, entry in enumerate(state.values()):
        entry.fill_(number + 1)
    process = context.Process(target=sum_entries, args=(state, results := context.Queue()))
    process.start()
    assert results.get(timeout=120) == {A: 40, B: 80, C: 63}
    process.join()
    assert (module.table("b") == 7).all() and (state[B] == 7).all() and (module.table("a") == 1).all()


SPOILERS = {
    "meta device": lambda value: value.to("meta"),
    "sparse": lambda value: value.to_sparse(),
    "torch.int8": lambda value: value.to(torch.int8),
    "torch.complex64": lambda value: value.to(torch.complex64),
    "shape|got torch.uint8": lambda value: value[1:],
}


@every_kind
@pytest.mark.parametrize("message", SPOILERS)
@pytest.mark.parametrize("options", [{}, {"assign": True, "strict": False}], ids=str)
def test_a_bad_last_entry_changes_nothing(device, kind, message, options):
    module, state = KINDS[kind](device), KINDS[kind](device).state_dict()
    before = snapshot(module)
    state[last_weight(state)] = SPOILERS[message](state[last_weight(state)])
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(state, **options)
    assert_equal(module.state_dict(), before)


@every_kind
def test_wrong_keys_change_nothing_if_they_raise(device, kind):
    module, state = KINDS[kind](device), KINDS[kind](device).state_dict()
    before = snapshot(module)
    with pytest.raises(RuntimeError, match=r'Unexpected key.*"spare"'):
        module.load_state_dict({**state, "spare": torch.ones(1)})
    with pytest.raises(RuntimeError, match="Missing key"):
        module.load_state_dict({key: value for key, value in state.items() if key != last_weight(state)})
    assert_equal(module.state_dict(), before)
    assert module.load_state_dict({**state, "spare": torch.ones(1)}, strict=False).unexpected_keys == ["spare"]
    assert_equal(module.state_dict(), state)


@every_kind
def test_a_hook_renames_keys_once(kind):
    module, state = KINDS[kind]("cpu"), KINDS[kind]("cpu").state_dict()
    module.register_load_state_dict_pre_hook(lambda _, own, *rest: own.update({k[4:]: own.pop(k) for k in list(own)}))
    module.load_state_dict({f"old.{key}": value for key, value in state.items()})
    assert_equal(module.state_dict(), state)


@every_kind
def test_onto_the_meta_device(device, kind):
    module, state = KINDS[kind]("meta"), KINDS[kind](device).state_dict()
    module.load_state_dict(module.state_dict())
    with pytest.raises(RuntimeError, match=r"meta device; call to_empty"):
        module.load_state_dict(state)
    if kind != "pair":
        with pytest.raises(RuntimeError, match="needs every table"):
            module.load_state_dict({**state, C: state[C].to("meta")}, assign=True)
        assert module.weight.is_meta
    module.load_state_dict(state, assign=True)
    assert_equal(module.state_dict(), state)


@every_kind
def test_built_in_inference_mode(kind):
    with torch.inference_mode():
        module = KINDS[kind]("cpu")
    state = KINDS[kind]("cpu").state_dict()
    module.load_state_dict(state)
    assert_equal(module.state_dict(), state)


@pytest.mark.parametrize("location", ["device", "host"])
@pytest.mark.parametrize(
    ("own", "given", "result"),
    [
        (torch.float32, {A: torch.bfloat16}, torch.float32),
        (torch.bfloat16, {A: torch.float32}, torch.float32),
        (torch.float16, {A: torch.bfloat16}, torch.float32),
        (torch.float32, {A: torch.bfloat16, B: torch.float16, C: torch.bfloat16}, torch.float32),
        (torch.float32, dict.fromkeys([A, B, C], torch.bfloat16), torch.bfloat16),
    ],
)
def test_assign_rounds_no_table(device, location, own, given, result):
    module = TableBatchedEmbedding(TABLES, dtype=own, device=device, location=location)
    before = snapshot(module)
    state = {key: torch.randn_like(before[key], dtype=dtype) for key, dtype in given.items()}
    module.load_state_dict(state, strict=False, assign=True)
    assert module.weight.dtype == result and module.weight.device.type == device
    assert_equal(module.state_dict(), {key: value.to(result) for key, value in (before | state).items()})


def test_assign_refuses_a_dtype_that_it_cannot_keep():
    for kind in "float", "pair":
        module = KINDS[kind]("cpu")
        with pytest.raises(RuntimeError, match=r"is torch.float64"):
            module.load_state_dict({key: value.double() for key, value in module.state_dict().items()}, assign=True)


@pytest.mark.parametrize(
    ("number", "saved", "own"),
    [
        (2**31, torch.int64, torch.int32),
        (2**24 + 1, torch.int64, torch.float32),
        (-1, torch.int8, torch.uint8),
        (0.5, torch.float32, torch.int32),
    ],
)
def test_a_pair_refuses_to_truncate(number, saved, own):
    with pytest.raises(RuntimeError, match=f"is {saved}, but it is loaded into {own}"):
        HostDeviceBufferPair(1, own).load_state_dict({"contents": torch.tensor([number], dtype=saved)})


def test_whole_numbers_that_fit_are_loaded():
    module, pair = KINDS["float"]("cpu"), HostDeviceBufferPair(3, torch.int32)
    module.load_state_dict({A: torch.arange(40).view(5, 8)}, strict=False)
    pair.load_state_dict({"contents": torch.arange(3)})
    assert module.table("a").flatten().tolist() == list(range(40)) and pair.host.tolist() == [0, 1, 2]


def test_quantized_bytes_are_not_floats():
    module = TableBatchedEmbedding(TABLES[:2])
    before, state = snapshot(module), QuantizedTableBatchedEmbedding.from_float(module, "int4").state_dict()
    assert state[A].shape == before[A].shape
    with pytest.raises(RuntimeError, match="is quantized; load it into a QuantizedTableBatchedEmbedding"):
        module.load_state_dict(state, strict=False)
    with pytest.raises(RuntimeError, match=r"is torch.uint8"):
        module.load_state_dict({A: state[A]}, strict=False)
    assert_equal(module.state_dict(), before)


@pytest.mark.parametrize(
    ("key", "spoil", "message"),
    [
        *[("tables.c.exp_avg_sq", spoil, message) for message, spoil in SPOILERS.items()],
        *[("step", lambda _, n=n: torch.tensor(n), "whole number") for n in (-1, 1.5, float("nan"), float("inf"))],
        ("step", SPOILERS["meta device"], "meta device"),
        ("seed", torch.Tensor.float, "torch.float32"),
    ],
)
def test_bad_optimizer_state_changes_nothing(device, key, spoil, message):
    optimizer, state = trained(device), snapshot(trained(device))
    before = snapshot(optimizer)
    state["param_groups"][0]["lr"] = 7
    state["state"][0][key] = spoil(state["state"][0][key])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_equal(optimizer.state_dict()["state"], before["state"])
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]


def test_an_optimizers_own_state_under_swapped_names(device):
    optimizer = trained(device)
    state = optimizer.state_dict()
    own = state["state"][0]
    own["tables.a.exp_avg"], own["tables.b.exp_avg"] = own["tables.b.exp_avg"], own["tables.a.exp_avg"]
    expected = copy.deepcopy(own)
    optimizer.load_state_dict(state)
    assert_equal(optimizer.state_dict()["state"][0], expected)


def test_groups_that_share_a_tensor_get_their_own_rates():
    groups = [{"params": [nn.Parameter(torch.ones(2))]} for _ in range(2)]
    optimizer = opspack.optim.SGD(groups, lr=torch.tensor(1.0))
    state = optimizer.state_dict()
    state["param_groups"][0]["lr"] = 0.5  # The second keeps the live tensor.
    optimizer.load_state_dict(state)
    assert [float(group["lr"]) for group in optimizer.param_groups] == [0.5, 1]


def test_one_table_is_saved_alone():
    file = io.BytesIO()
    torch.save(TableBatchedEmbedding([Table("a", 1, 8), Table("b", 10_000, 8)]).state_dict()[A], file)
    assert file.tell() < 10_000
