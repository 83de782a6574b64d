"""A TorchRec program that knows nothing of opspack. It compares sharded models with plain PyTorch ones.

Usage, under torchrun: sharded.py FOLDER CASE... Each rank writes what failed in each case to FOLDER/rank<N>.json.
"""

import json
import os
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.types import ShardedTensor, ShardingPlan
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

LR, EPS = 0.125, 0.25
# Rows, features and pooling. The last has fewer rows than there are ranks, so one of its row-wise shards is empty.
TABLES = {"a": (21, ["f0", "f1"], "SUM"), "b": (13, ["f2"], "SUM"), "c": (9, ["f3"], "MEAN"), "d": (1, ["f4"], "SUM")}
TABLE_OF = {feature: name for name, (_, features, _) in TABLES.items() for feature in features}
KEYS = ["f3", "f0", "f4", "f2", "f1"]  # Not the tables' order.
DEVICE = torch.device(os.environ.get("SHARDED_DEVICE", "cpu"))


def seeded(*numbers):
    return torch.Generator().manual_seed(hash(numbers) % 2**31)


def dim_of(name, kind):
    return 8 if kind in ("sequence", "dedup") else {"a": 8, "b": 24, "c": 16, "d": 8}[name]


def draw(kind, step, rank):
    """A rank's lengths, ids and weights by key, and for a variable batch, which bag each sample uses."""
    generator, bags, inverse = seeded(step, rank), {}, []
    for number, key in enumerate(KEYS):
        batch = (1 + (number + step) % 4 if "variable" in kind else 5) + (2 * rank if "uneven" in kind else 0)
        lengths = torch.randint(4, (batch,), generator=generator)
        ids = torch.randint(TABLES[TABLE_OF[key]][0], (int(lengths.sum()),), generator=generator)
        bags[key] = lengths, ids, torch.rand(len(ids), generator=generator) + 0.5
        inverse.append(torch.randint(batch, (6,), generator=generator))
    return bags, torch.stack(inverse) if "variable" in kind else None


def keyed(kind, bags, inverse):
    lengths, ids, weights = (torch.cat(parts) for parts in zip(*bags.values(), strict=True))
    variable = {}
    if inverse is not None:
        strides = [[len(own[0])] for own in bags.values()]
        variable = {"stride_per_key_per_rank": strides, "inverse_indices": (KEYS, inverse)}
    weights = weights if kind == "weighted" else None
    return torchrec.KeyedJaggedTensor(KEYS, ids, weights, lengths.int(), **variable).to(DEVICE)


def loss_of(outputs, step, rank):
    generator = seeded(step, rank, 1)
    return sum((outputs[key] * torch.randn(outputs[key].shape, generator=generator).to(DEVICE)).sum() for key in KEYS)


def pooling_of(name, kind):
    return "SUM" if kind in ("weighted", "variable_sum") else TABLES[name][2]


class Plain:
    """The unsharded model, which sees every rank's batch."""

    def __init__(self, kind, rowwise):
        self.kind, self.rowwise = kind, rowwise
        self.tables = {
            name: torch.randn(rows, dim_of(name, kind), generator=seeded(rows)).to(DEVICE).requires_grad_()
            for name, (rows, _, _) in TABLES.items()
        }
        self.sums = {name: torch.zeros_like(t[:, 0] if rowwise else t) for name, t in self.tables.items()}

    def forward(self, bags, inverse):
        outputs = {}
        for number, (key, bag) in enumerate(bags.items()):
            (lengths, ids, weights), name = (tensor.to(DEVICE) for tensor in bag), TABLE_OF[key]
            if self.kind in ("sequence", "dedup"):
                outputs[key] = self.tables[name][ids]
                continue
            options = {"per_sample_weights": weights if self.kind == "weighted" else None}
            mode = pooling_of(name, self.kind).lower()
            pooled = F.embedding_bag(ids, self.tables[name], lengths.cumsum(0) - lengths, mode=mode, **options)
            outputs[key] = pooled if inverse is None else pooled[inverse[number]]
        return outputs

    def train(self, step, world):
        """Returns each rank's outputs."""
        outputs = [self.forward(*draw(self.kind, step, rank)) for rank in range(world)]
        loss = sum(loss_of(own, step, rank) for rank, own in enumerate(outputs)) / world
        for name, grad in zip(self.tables, torch.autograd.grad(loss, list(self.tables.values())), strict=True):
            self.sums[name] += grad.square().mean(1) if self.rowwise else grad.square()
            self.tables[name].data -= LR * grad / (self.sums[name].sqrt() + EPS).view(len(grad), -1)
        return outputs


def plan_of(collection, sharding, sharder):
    world = dist.get_world_size()
    choices = {
        "table_wise": lambda number: sharding_plan.table_wise(rank=(number + 1) % world),
        "row_wise": lambda number: sharding_plan.row_wise(),
        "column_wise": lambda number: sharding_plan.column_wise(ranks=[(number + 1) % world, number // 2 % world]),
        "data_parallel": lambda number: sharding_plan.data_parallel(),
    }
    kernels = "fused", "fused_uvm_caching", "fused_uvm", "fused_uvm_caching"
    on_host = {"on_host": lambda number: sharding_plan.table_wise(rank=0, compute_kernel=kernels[number])}
    chosen = list(choices.values()) if sharding == "mixed" else [(choices | on_host)[sharding]] * len(TABLES)
    tables = {name: choose(number) for number, (name, choose) in enumerate(zip(TABLES, chosen, strict=True))}
    options = {"sharder": sharder, "local_size": world, "world_size": world, "device_type": DEVICE.type}
    return ShardingPlan({"embeddings": sharding_plan.construct_module_sharding_plan(collection, tables, **options)})


class Model(torch.nn.Module):
    def __init__(self, embeddings):
        super().__init__()
        self.embeddings = embeddings

    def forward(self, features):
        outputs = self.embeddings(features).wait()
        return outputs.to_dict() if hasattr(outputs, "to_dict") else {key: own.values() for key, own in outputs.items()}


def shard(kind, sharding, rowwise):
    common = [
        {"name": name, "num_embeddings": rows, "embedding_dim": dim_of(name, kind), "feature_names": features}
        for name, (rows, features, _) in TABLES.items()
    ]
    meta = torch.device("meta")
    if kind in ("sequence", "dedup"):
        collection = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**own) for own in common], meta)
        sharder = EmbeddingCollectionSharder(use_index_dedup=kind == "dedup")
    else:
        configs = [
            torchrec.EmbeddingBagConfig(**own, pooling=torchrec.PoolingType[pooling_of(own["name"], kind)])
            for own in common
        ]
        collection = torchrec.EmbeddingBagCollection(configs, kind == "weighted", meta)
        codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP32), device=DEVICE)
        sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs if kind == "fp16_wire" else None)
    optimizer = RowWiseAdagrad if rowwise else torch.optim.Adagrad
    _apply_optimizer_in_backward(optimizer, collection.parameters(), {"lr": LR, "eps": EPS})
    plan = None if sharding == "default" else plan_of(collection, sharding, sharder)
    return torchrec.distributed.DistributedModelParallel(
        Model(collection), device=DEVICE, plan=plan, sharders=[sharder]
    )


def local_parts(tensor, whole):
    """Pairs of what this rank holds of a tensor, and the same part of `whole`."""
    if not isinstance(tensor, ShardedTensor):
        return [(tensor, whole)]
    places = [zip(own.metadata.shard_offsets, own.metadata.shard_sizes, strict=True) for own in tensor.local_shards()]
    parts = [whole[tuple(slice(start, start + size) for start, size in place)] for place in places]
    return [(own.tensor, part) for own, part in zip(tensor.local_shards(), parts, strict=True)]


def table_parts(model, plain):
    state = model.state_dict()
    return [
        pair for key, tensor in state.items() for pair in local_parts(tensor, plain.tables[key.split(".")[-2]].data)
    ]


def start(kind, sharding, rowwise):
    model, plain = shard(kind, sharding, rowwise), Plain(kind, rowwise)
    for own, part in table_parts(model, plain):
        own.detach().copy_(part)
    return model, plain


def train(model, plain, steps):
    """Returns pairs that should be close. They are compared later, so that no rank leaves a collective early."""
    pairs, rank = [], dist.get_rank()
    replicated = [parameter for _, parameter in in_backward_optimizer_filter(model.named_parameters())]
    optimizers = [model.fused_optimizer, *([torch.optim.Adagrad(replicated, LR, eps=EPS)] if replicated else [])]
    for step in steps:
        outputs = model(keyed(plain.kind, *draw(plain.kind, step, rank)))
        loss_of(outputs, step, rank).backward()
        for optimizer in optimizers:
            optimizer.step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        expected = plain.train(step, dist.get_world_size())[rank]
        pairs.append((outputs, {key: expected[key] for key in outputs}))
    return pairs + table_parts(model, plain)


def check_training(kind, sharding, folder):
    # Row-wise state belongs to a column shard, so only whole rows can equal the unsharded model's.
    pairs = train(*start(kind, sharding, sharding in ("table_wise", "row_wise")), range(3))
    for number, pair in enumerate(pairs):
        rounded = kind == "fp16_wire" and number < 3  # The outputs, which are below 16.
        torch.testing.assert_close(*pair, **({"rtol": 0, "atol": 2**-7} if rounded else {"rtol": 1e-5, "atol": 1e-5}))


def checkpoint_of(model):
    return {"model": model.state_dict(), "optimizer": model.fused_optimizer.state_dict()}


def save(folder):
    model, plain = start("pooled", "row_wise", True)
    train(model, plain, range(2))
    dcp.save(checkpoint_of(model), checkpoint_id=folder / "checkpoint")


def resume(folder):
    """From what `save` wrote on two ranks."""
    model, plain = shard("pooled", "table_wise", True), Plain("pooled", True)
    for step in range(2):
        plain.train(step, 2)
    state = checkpoint_of(model)
    assert set(state["optimizer"]["state"]["embeddings.embedding_bags.a.weight"]) == {"a.momentum1"}
    dcp.load(state, checkpoint_id=folder / "checkpoint")
    model.load_state_dict(state["model"])
    model.fused_optimizer.load_state_dict(state["optimizer"])
    for pair in train(model, plain, range(2, 4)):
        torch.testing.assert_close(*pair, rtol=1e-5, atol=1e-5)


def main():
    folder, failures = Path(sys.argv[1]), {}
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", timeout=timedelta(seconds=120))
    for case in sys.argv[2:]:
        check = {"save": save, "resume": resume}.get(case) or partial(check_training, *case.split("-"))
        try:
            check(folder)
            failures[case] = None
        except Exception:
            failures[case] = traceback.format_exc()
        (folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
