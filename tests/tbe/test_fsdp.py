"""A module that FSDP2 has sharded trains, saves and loads as one that it has not."""

import datetime

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from opspack import Table, TableBatchedEmbedding

TABLES = [Table("a", 5, 4), Table("b", 7, 3)]
FULL = StateDictOptions(full_state_dict=True)


def build(seed, device="cpu"):
    torch.manual_seed(seed)
    return TableBatchedEmbedding(TABLES, device=device)


def loss(module, rank):
    return module(torch.tensor([rank, 2, 3, rank + 4]), torch.arange(5)).square().sum()


def check(sharded, whole):
    torch.testing.assert_close(get_model_state_dict(sharded, options=FULL), whole.state_dict())
    torch.testing.assert_close(loss(sharded, 0), loss(whole, 0))


def run(rank, ranks, folder):
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks, timeout=timeout)
    mesh = init_device_mesh("cpu", (ranks,))
    module, whole = fully_shard(build(0), mesh=mesh), build(0)
    optimizers = [torch.optim.Adam(own.parameters(), lr=0.1) for own in (module, whole)]
    for _ in range(3):
        loss(module, rank).backward()
        (sum(loss(whole, other) for other in range(ranks)) / ranks).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    check(module, whole)

    dcp.save(get_model_state_dict(module), checkpoint_id=folder / "saved")
    resumed = fully_shard(build(1, "meta"), mesh=mesh)
    with pytest.raises(RuntimeError, match=r"FSDP2 has sharded; call to_empty"):
        resumed.load_state_dict(whole.state_dict(), assign=True)
    resumed.to_empty(device="cpu")
    torch.manual_seed(2)
    resumed.reset_parameters()
    check(resumed, build(2))
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder / "saved")
    set_model_state_dict(resumed, state)
    check(resumed, whole)

    set_model_state_dict(module, build(3).state_dict(), options=FULL)
    check(module, whole := build(3))
    for own in module, whole:
        own.load_state_dict({"tables.b.weight": torch.ones(7, 3)}, strict=False, assign=True)
    check(module, whole)

    module.reshard()
    assert torch.equal(module.table("a").full_tensor(), whole.table("a"))
    if ranks > 1:
        with pytest.raises(RuntimeError, match="inference tensor"):
            module.table("a").zero_()
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 2])
def test_fully_shard(ranks, tmp_path):
    torch.multiprocessing.spawn(run, (ranks, tmp_path), ranks)
