"""A TorchRec program that trains sharded managed-collision collections. It is run as `sharded.py` is."""

import json
import os
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import embedding, mc_embedding, mc_embeddingbag, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import hash_mc_modules, mc_embedding_modules, mc_modules

ROWS, DIM, LR, KEYS = 32, 8, 0.25, ["f0", "f1"]
DEVICE, META = torch.device(os.environ.get("SHARDED_DEVICE", "cpu")), torch.device("meta")


def shard(kind):
    table = {"name": "t", "num_embeddings": ROWS, "embedding_dim": DIM, "feature_names": KEYS}
    if kind == "pooled":
        configs = [torchrec.EmbeddingBagConfig(**table)]
        tables = torchrec.EmbeddingBagCollection(configs, device=META)
        wrap = mc_embedding_modules.ManagedCollisionEmbeddingBagCollection
        sharder = mc_embeddingbag.ManagedCollisionEmbeddingBagCollectionSharder()
    else:
        configs = [torchrec.EmbeddingConfig(**table)]
        tables = torchrec.EmbeddingCollection(configs, META)
        wrap = mc_embedding_modules.ManagedCollisionEmbeddingCollection
        inner = embedding.EmbeddingCollectionSharder(use_index_dedup=kind == "dedup")
        sharder = mc_embedding.ManagedCollisionEmbeddingCollectionSharder(inner)
    slots = mc_modules.MCHManagedCollisionModule(ROWS, META, mc_modules.DistanceLFU_EvictionPolicy(), 1, 4000)
    if kind == "hashed":
        slots = hash_mc_modules.HashZchManagedCollisionModule(ROWS, META, 4)
    module = wrap(tables, mc_modules.ManagedCollisionCollection({"t": slots}, configs), kind != "dedup")
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": LR})
    world = dist.get_world_size()
    plan = sharding_plan.construct_module_sharding_plan(
        module, {"t": sharding_plan.row_wise()}, sharder, world, world, DEVICE.type
    )
    return torchrec.distributed.DistributedModelParallel(
        module, device=DEVICE, plan=ShardingPlan({"": plan}), sharders=[sharder]
    )


def whole_table(model):
    (weight,) = (tensor for key, tensor in model.state_dict().items() if key.endswith("t.weight"))
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, weight.local_shards()[0].tensor.cpu())
    return torch.cat(parts).to(DEVICE)


def train(kind):
    """Each step must be that of a plain table, at the rows which the ids were given."""
    model, pairs = shard(kind), []
    for step in range(3):
        generator = torch.Generator().manual_seed(10 * step + dist.get_rank())
        ids = torch.randint(20, (12,), generator=generator) * 199
        outputs, remapped = model(torchrec.KeyedJaggedTensor(KEYS, ids, lengths=torch.full((6,), 2)).to(DEVICE))
        actual = torch.cat([outputs[key] if kind == "pooled" else outputs[key].values() for key in KEYS])
        table = whole_table(model).requires_grad_()
        if kind == "dedup":  # TorchRec cannot return the remapped ids of a deduplicated batch.
            rows = torch.cdist(actual, table).argmin(1)
        else:
            rows = torch.cat([remapped[key].values() for key in KEYS])
        expected = table[rows].view(6, 2, DIM).sum(1) if kind == "pooled" else table[rows]
        grad = torch.randn(actual.shape, generator=generator).to(DEVICE)
        actual.backward(grad)
        expected.backward(grad)
        dist.all_reduce(table.grad)
        pairs += [(actual, expected), (whole_table(model), table - LR * table.grad / dist.get_world_size())]
    assert len(rows.unique()) > 2
    for pair in pairs:
        torch.testing.assert_close(*pair)


def main():
    folder, failures = Path(sys.argv[1]), {}
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(seconds=120))
    for case in sys.argv[2:]:
        try:
            train(case)
            failures[case] = None
        except Exception:
            failures[case] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
