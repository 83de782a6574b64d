import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from opspack.transfer import HostDeviceBufferPair, masked_index_put_
from tests.transfer.helpers import run_without_copies, same_bits


class Model(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(3, device=device))
        self.pair = HostDeviceBufferPair((5, 3), device=device).fill_random_()

    def forward(self, indices, values):
        masked_index_put_(self.pair.dev, indices, values)
        self.pair.dev += 1
        return self.pair.dev * self.scale


def holds(pair, expected):
    return same_bits(pair.host, expected) and same_bits(pair.dev, expected)


def stored(pair):
    return pair.state_dict()["contents"]


@pytest.mark.parametrize("shape", [7, (5, 3), (), (0, 4), torch.Size([2, 3, 4])], ids=str)
@pytest.mark.parametrize(("dtype", "fill"), [(torch.bfloat16, 1.5), (torch.int64, 2**53 + 1), (torch.bool, True)])
def test_construction(device, shape, dtype, fill):
    pair = HostDeviceBufferPair(shape, dtype, fill, device)
    expected = torch.full((shape,) if isinstance(shape, int) else shape, fill, dtype=dtype)
    assert (pair.host.device.type, pair.dev.device.type) == ("cpu", device)
    assert pair.host.untyped_storage().nbytes() == expected.nbytes
    assert holds(pair, expected)
    assert same_bits(stored(pair), expected)
    assert holds(copy.deepcopy(pair), expected)


def test_from_tensor_copies(device):
    source = torch.randn(3, 5, device=device, requires_grad=True).t()
    pair = HostDeviceBufferPair.from_tensor(source)
    expected = source.detach().clone()
    source.detach().zero_()
    assert holds(pair, expected)
    assert pair.dev.device == source.device and not pair.dev.requires_grad


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("to_device", [False, True])
@pytest.mark.parametrize(
    ("rows", "copied"),
    [
        (None, [0, 1, 2, 3, 4, 5]),
        (slice(1, 3), [1, 2]),
        (slice(-2, None), [4, 5]),
        (slice(1, None, 2), [1, 3, 5]),
        ([4, -1, 0, 4], [0, 4]),
        ([], []),
        (torch.tensor([5, 2], dtype=torch.int32), [2, 5]),
    ],
    ids=str,
)
def test_sync(backend, rows, copied, to_device, non_blocking):
    pair = HostDeviceBufferPair((6, 4), fill=-1, device=backend)
    source, target = (pair.host, pair.dev) if to_device else (pair.dev, pair.host)
    new, expected = torch.randn(6, 4), torch.full((6, 4), -1.0)
    source.copy_(new)
    (pair.sync_to_device if to_device else pair.sync_to_host)(rows, non_blocking)
    if non_blocking:
        pair.wait()
    expected[copied] = new[copied]
    assert same_bits(target, expected) and same_bits(source, new)
    assert same_bits(stored(pair), new)


def test_bad_arguments(device):
    pair = HostDeviceBufferPair((6, 4), device=device)
    with pytest.raises(IndexError, match=r"rows\[1\] is 6"):
        pair.sync_to_device([0, 6])
    with pytest.raises(TypeError, match=r"rows must be int32 or int64, got torch\.bool"):
        pair.sync_to_host(torch.ones(6, dtype=torch.bool))
    with pytest.raises(TypeError, match="rows is True"):
        pair.sync_to_host(True)
    with pytest.raises(AttributeError, match=r"pair\.dev\.copy_"):
        pair.dev = torch.ones(6, 4)
    with pytest.raises(ValueError, match=r"shape is \[2, -1\]"):
        HostDeviceBufferPair((2, -1))
    assert not stored(pair).any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int16], ids=str)
def test_fill_random(device, dtype):
    first, second = (
        HostDeviceBufferPair(2000, dtype, device=device).fill_random_(2, 10, torch.Generator(device).manual_seed(1))
        for _ in range(2)
    )
    assert holds(first, second.host)
    drawn = first.host.float()
    assert 2 <= drawn.min() < 3 and 9 <= drawn.max() <= 10 and 5 < drawn.mean() < 6.5


def test_fill_random_defaults(device):
    assert 0.99 < HostDeviceBufferPair(2000, device=device).fill_random_().host.max() < 1
    assert HostDeviceBufferPair(9000, torch.uint8, device=device).fill_random_().host.unique().numel() == 256


def test_state_is_refused_when_both_sides_were_written(device):
    pair = HostDeviceBufferPair(3, device=device)
    pair.host[0] = 1
    pair.dev[1] = 2
    pair.sync_to_host([1])
    with pytest.raises(RuntimeError, match=r"both were written.*sync_to_device\(\) to keep host"):
        pair.state_dict()
    assert (pair.host.tolist(), pair.dev.tolist()) == ([1, 2, 0], [0, 2, 0])
    pair.sync_to_device()
    assert stored(pair).tolist() == [1, 2, 0]


def test_unrecorded_write_is_not_lost_silently(device):
    pair = HostDeviceBufferPair(3, fill=torch.nan, device=device)
    assert stored(pair).isnan().all()
    pair.dev.data[0] = 1
    with pytest.raises(RuntimeError, match="does not record"):
        pair.state_dict()


@given(steps=st.lists(st.sampled_from(["host", "dev", "up", "down", "row up", "row down", "state"]), max_size=12))
def test_random_histories(device, steps):
    pair = HostDeviceBufferPair(4, torch.int64, device=device)
    sides, written = {"host": [0] * 4, "dev": [0] * 4}, set()
    for time, step in enumerate([*steps, "state"], start=1):
        row = time % 4
        source, target = ("host", "dev") if step.endswith("up") else ("dev", "host")
        sync = pair.sync_to_device if step.endswith("up") else pair.sync_to_host
        if step in sides:
            getattr(pair, step)[row] = sides[step][row] = time
            written.add(step)
        elif step.startswith("row"):
            sync([row])
            sides[target][row] = sides[source][row]
        elif step != "state":
            sync()
            sides[target], written = list(sides[source]), set()
        elif len(written) == 2 and sides["host"] != sides["dev"]:
            with pytest.raises(RuntimeError, match="both were written"):
                pair.state_dict()
        else:
            if written != {"host"}:
                sides["host"], written = list(sides["dev"]), set()
            assert stored(pair).tolist() == sides["host"]
        assert {"host": pair.host.tolist(), "dev": pair.dev.tolist()} == sides


def through_torch_save(source, target, folder):
    torch.save(source.state_dict(), folder / "model.pt")
    target.load_state_dict(torch.load(folder / "model.pt", map_location="cpu"))


def through_safetensors(source, target, folder):
    safetensors.torch.save_model(source, str(folder / "model.safetensors"))
    safetensors.torch.load_model(target, folder / "model.safetensors")


def through_distributed_checkpoint(source, target, folder):
    target = torch.compile(target)  # Its keys get a prefix, which the checkpoint's lack.
    dcp.save(get_model_state_dict(source), checkpoint_id=folder)
    state = get_model_state_dict(target)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(target, state)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("side", ["host", "dev"])
@pytest.mark.parametrize("through", [through_torch_save, through_safetensors, through_distributed_checkpoint])
def test_checkpoints(device, through, side, tmp_path):
    for number, target_device in enumerate({device, "cpu"}):
        source, target = Model(device), Model(target_device)
        expected = getattr(source.pair, side).mul_(3).clone()
        host, dev = target.pair.host, target.pair.dev
        (folder := tmp_path / str(number)).mkdir()
        through(source, target, folder)
        assert holds(target.pair, expected)
        assert target.pair.host is host and target.pair.dev is dev


def test_stored_format(device):
    state = Model(device).state_dict()
    assert list(state) == ["scale", "pair.contents"]
    assert type(state["pair.contents"]) is torch.Tensor and state["pair.contents"].is_cpu
    assert state._metadata["pair"] == {"version": 1}
    state._metadata["pair"]["version"] = 2
    with pytest.raises(RuntimeError, match=r"format 2.*upgrade opspack"):
        Model(device).load_state_dict(state)


def test_refused_state_changes_nothing(device):
    pair = HostDeviceBufferPair(3, device=device)
    pair.host.fill_(5)
    with pytest.raises(RuntimeError, match="size mismatch for contents"):
        pair.load_state_dict({"contents": torch.ones(4)})
    assert pair.load_state_dict({"other": torch.ones(3)}, strict=False) == (["contents"], ["other"])
    assert stored(pair).tolist() == [5, 5, 5]


def saved_and_loaded(module, **options):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **options)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded])
@pytest.mark.parametrize("side", ["host", "dev"])
def test_copies_are_independent(device, duplicate, side):
    pair = HostDeviceBufferPair(3, fill=1, device=device)
    getattr(pair, side).fill_(2)
    twin = duplicate(pair)
    assert same_bits(twin.host, pair.host) and same_bits(twin.dev, pair.dev)
    assert twin.dev.device == pair.dev.device
    pair.fill_random_()
    assert stored(twin).tolist() == [2, 2, 2]


def test_pickle_opens_without_the_gpu(device):
    pair = HostDeviceBufferPair(3, device=device)
    pair.dev.fill_(2)
    twin = saved_and_loaded(pair, map_location="cpu")
    assert twin.dev.is_cpu and stored(twin).tolist() == [2, 2, 2]


def test_multiprocessing_leaves_the_host_side_in_place():
    pair = HostDeviceBufferPair(3, fill=4)
    address = pair.host.data_ptr()
    twin = pickle.loads(ForkingPickler.dumps(pair))
    assert pair.host.data_ptr() == address
    assert holds(twin, pair.host)


@pytest.mark.parametrize("side", ["host", "dev"])
def test_to_device_moves_only_dev(device, side):
    pair = HostDeviceBufferPair(3)
    host = pair.host
    getattr(pair, side).fill_(2)
    pair.to(device)
    assert pair.host is host and pair.dev.device.type == device
    assert stored(pair).tolist() == [2, 2, 2]


def test_to_dtype_casts_both_sides(device):
    data = torch.tensor([0.1, torch.nan, 3]).repeat(2, 2, 2, 1)
    pair = HostDeviceBufferPair.from_tensor(data, device).to(torch.float16, memory_format=torch.channels_last)
    assert holds(pair, stored(pair))
    torch.testing.assert_close(pair.host, data.half(), equal_nan=True, rtol=0, atol=0)


def test_built_on_meta(device):
    with torch.device("meta"):
        pair, assigned = HostDeviceBufferPair((2, 3)), HostDeviceBufferPair((2, 3))
    assert pair.host.is_meta and stored(pair).is_meta
    assert holds(pair.to_empty(device=device), stored(pair))
    data = torch.randn(2, 3)
    for target in (pair, assigned):
        target.load_state_dict({"contents": data}, assign=True)
        assert holds(target, data) and target.dev.data_ptr() != data.data_ptr()
    assert pair.dev.device.type == device


def test_inference_mode(device):
    with torch.inference_mode():
        pair = copy.deepcopy(HostDeviceBufferPair(3).to(device).double())
        pair.dev.add_(2)
        assert stored(pair).tolist() == [2, 2, 2]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writes_in_a_compiled_forward_reach_the_state(device, mode):
    model = Model(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    expected = model.pair.host.clone()
    for step in range(2):
        values = torch.randn(1, 3)
        with mode(), torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            out = compiled(torch.tensor([step], device=device), values.to(device))
        expected[step] = values
        expected += 1
        assert same_bits(out, expected.to(device) * model.scale)
        assert same_bits(stored(model.pair), expected)


def test_masked_op_alone_in_a_compiled_forward_counts_as_a_write(device):
    pair = HostDeviceBufferPair((2, 1), device=device)
    step = torch.compile(lambda indices, values: masked_index_put_(pair.dev, indices, values), fullgraph=True)
    with torch.no_grad():
        step(torch.tensor([1], device=device), torch.ones(1, 1, device=device))
    assert stored(pair).tolist() == [[0], [1]]


def test_syncs_in_a_compiled_forward(device):
    pair = HostDeviceBufferPair((4, 2), device=device)

    def step(rows, values):
        pair.sync_to_device(non_blocking=True)
        masked_index_put_(pair.dev, rows, values)
        pair.sync_to_host(rows[:1])
        pair.sync_to_host(slice(3, 4))

    pair.host.fill_(1)
    run_without_copies(step, torch.tensor([0, 3], device=device), torch.full((2, 2), 7.0, device=device))
    assert holds(pair, torch.tensor([[7.0, 7], [1, 1], [1, 1], [7, 7]]))
    assert same_bits(stored(pair), pair.dev)


def test_export(device):
    model = Model(device)
    args = (torch.tensor([2], device=device), torch.randn(1, 3, device=device))
    exported = torch.export.export(copy.deepcopy(model), args).module()
    assert torch.equal(exported(*args), model(*args))


def test_sharing_the_state_dict_leaves_host_in_place(device):
    pair = HostDeviceBufferPair((4, 3), fill=2, device=device)
    address = pair.host.data_ptr()
    assert (pair.state_dict()["contents"].share_memory_() == 2).all()
    assert pair.host.data_ptr() == address
