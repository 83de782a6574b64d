"""Scenarios with dynamic tables."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import opspack
from tests.distributed.models import adagrad, assert_same_on_all_ranks
from tests.distributed.scenarios import allow_dense, scenario
from tests.dynamic import plain


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb = opspack.TableBatchedEmbedding([opspack.DynamicTable("t", 24, 4, min_count=2, init_scale=0.5)])
        self.bias = nn.Parameter(torch.zeros(4))

    def forward(self, ids):
        return (self.emb.lookup("t", ids) + self.bias).sin().sum()


def _ids(rank, step):
    generator = torch.Generator().manual_seed(2 * step + rank)
    return (torch.randint(16, (4 * ((step + rank) % 4),), generator=generator) + 3 * step) << 40


def _step(model, optimizer, loss):
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    optimizer.zero_grad()


@scenario()
def dynamic_tables_admit_the_ids_of_all_ranks():
    model, alone = Model(), Model()
    for own, rank in (model, dist.get_rank()), (alone, 0):  # The ranks start with other ids.
        _step(own, adagrad(own.emb.parameters()), own(torch.tensor([7 + rank] * 2)))
        own.zero_grad()
    wrapped = DistributedDataParallel(opspack.replicate(model))
    assert not wrapped.modules_buffers  # Or it would broadcast the maps at each forward.
    optimizers = adagrad(model.parameters()), adagrad(alone.parameters())
    for step in range(20):
        _step(model, optimizers[0], wrapped(_ids(dist.get_rank(), step)))
        _step(alone, optimizers[1], (alone(torch.cat([_ids(0, step), _ids(1, step)]))) / 2)
    assert_same_on_all_ranks(model.state_dict().values())
    assert alone.emb.id_stats("t")["evictions"] > 10 and plain.owners(model.emb, "t") == plain.owners(alone.emb, "t")
    torch.testing.assert_close(model.state_dict(), alone.state_dict())


@scenario()
def dynamic_tables_refuse_ddp_alone():
    allow_dense()
    wrapped = DistributedDataParallel(Model())
    with pytest.raises((NotImplementedError, RuntimeError), match=r"call opspack\.replicate before DDP"):
        wrapped(_ids(0, 1)).backward()
