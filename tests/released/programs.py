"""What a user did with a release before storing its files, and goes on to do after. It uses public names only."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import opspack
from opspack.demo.__main__ import main as demo

TABLES = [opspack.Table("user", 11, 8), opspack.Table("größe", 7, 6)]
FORMATS = {"user": "int8", "größe": "int4"}
RUNS = {
    "adam": ("PartialRowwiseAdam", {}),
    "bf16": ("Adagrad", {"dtype": torch.bfloat16, "output_dtype": torch.float32}),
    "cached": ("RowwiseAdagrad", {"location": "host", "cache_rows": 5, "pooling": "mean"}),
}


def batch(number, device="cpu"):
    """Three features and four samples, by arithmetic, since random streams differ between versions of torch."""
    lengths = (torch.arange(12) + number) % 3
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return ((torch.arange(12) * 5 + number) % 7).to(device), offsets.to(device)


def build(run, device="cpu"):
    name, options = RUNS[run]
    embedding = opspack.TableBatchedEmbedding(TABLES, [0, 1, 1], device=device, **options)
    model = nn.ModuleDict({"embedding": embedding, "head": nn.Linear(20, 1, device=device)})
    return model, getattr(opspack.optim, name)(model.parameters(), lr=0.05)


def train(model, optimizer, numbers):
    for number in numbers:
        model.head(model.embedding(*batch(number, model.head.weight.device))).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def go_on(model, optimizer):
    return train(model, optimizer, [3, 4])


def build_fbgemm():
    opspack.compat.install()
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    specs = [(rows, dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for rows, dim in [(11, 8), (7, 4)]]
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(specs, [0, 1, 1], optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD)


def train_fbgemm(module, numbers):
    for number in numbers:
        module(*batch(number)).sin().sum().backward()
    return [table.clone() for table in module.split_embedding_weights()]


def save_distributed(model, optimizer, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)


def load_distributed(model, optimizer, folder):
    of_model, of_optimizer = get_state_dict(model, optimizer)
    dcp.load({"model": of_model, "optimizer": of_optimizer}, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=of_model, optim_state_dict=of_optimizer)


def serve(served):
    """Looks up, replaces a row, and looks up again."""
    device = served.weight.device
    before = served(*batch(5, device))
    served.update_rows("user", torch.tensor([3]), torch.arange(8.0)[None])
    return torch.stack([before, served(*batch(5, device))]).cpu()


class Served(nn.Module):
    """Ops of every family, for an exported program."""

    def __init__(self, trained, quantized):
        super().__init__()
        self.trained, self.quantized = trained, quantized

    def forward(self, indices, offsets):
        pooled = self.trained(indices, offsets) + self.quantized(indices, offsets)
        padded = opspack.jagged_to_padded_dense(indices[:, None].float(), [offsets], [2], -1.0)
        sums = opspack.segment_sum_csr(1, offsets, indices)
        return opspack.masked_index_put(pooled, indices[:1] % 2, pooled[1:2]), padded, sums


def run_demo(folder, checkpoint, epochs):
    lines = [f"{n % 13}\t{n * n % 17}\t{2 + 3 * (n % 13 + n * n % 17 > 13)}\t{n}\n" for n in range(400)]
    (folder / "u.data").write_text("".join(lines))
    demo([str(folder / "u.data"), "--device", "cpu", "--checkpoint", str(checkpoint), "--epochs", str(epochs)])
    return torch.load(checkpoint)["model"]
