"""One graph with a jagged op, a masked put, a buffer pair and both embedding kernels."""

import io

import pytest
import torch
from torch import nn

import opspack
from opspack import Table, TableBatchedEmbedding

BATCH, LONGEST, DIM = 16, 4, 8


class Model(nn.Module):
    def __init__(self, device, **options):
        super().__init__()
        self.v1 = TableBatchedEmbedding([Table("user", 30, DIM)], kernel="v1", dtype=torch.bfloat16, device=device)
        self.v2 = TableBatchedEmbedding([Table("item", 20, DIM)], kernel="v2", device=device, **options)
        self.history = TableBatchedEmbedding([Table("seen", 20, DIM)], pooling="none", device=device)
        self.overrides = opspack.HostDeviceBufferPair((3, DIM), device=device).fill_random_()
        self.head = nn.Linear((2 + LONGEST) * DIM, 1, device=device)

    def forward(self, ids, offsets, overridden):
        padded = opspack.jagged_to_padded_dense(self.history(ids, offsets), offsets, [LONGEST])
        users = opspack.masked_index_put(self.v1(ids, offsets).float(), overridden, self.overrides.dev)
        return self.head(torch.cat([users, self.v2(ids, offsets), padded.flatten(1)], 1))[:, 0]


class Run:
    def __init__(self, device, seed, compiled=True, **options):
        torch.manual_seed(seed)
        self.device, self.model = device, Model(device, **options)
        self.optimizer = opspack.optim.Adam(self.model.parameters(), lr=0.02)
        self.call = torch.compile(self.model, fullgraph=True, dynamic=True) if compiled else self.model

    def train(self, steps):
        losses = []
        for step in steps:
            torch.manual_seed(step)
            lengths = torch.randint(1, LONGEST + 1, (BATCH,))
            ids, offsets = torch.randint(20, (int(lengths.sum()),)), nn.functional.pad(lengths.cumsum(0), (1, 0))
            batch = (tensor.to(self.device) for tensor in (ids, offsets, torch.tensor([5, -1, 2])))
            loss = (self.call(*batch) - (ids[offsets[:-1]] % 2).to(self.device)).square().mean()
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            losses.append(loss.item())
        return losses


@pytest.mark.filterwarnings("error:.*into a dense tensor")
@pytest.mark.parametrize("options", [{}, {"location": "host", "cache_rows": 6}], ids=["device", "host"])
def test_trains_and_resumes_bit_for_bit(device, options):
    run = Run(device, 0, **options)
    losses = run.train(range(30))
    assert losses[0] == pytest.approx(Run(device, 0, compiled=False).train([0])[0], rel=1e-5)
    assert max(losses[-5:]) < losses[0] / 5

    file = io.BytesIO()
    torch.save([run.model.state_dict(), run.optimizer.state_dict()], file)
    file.seek(0)
    resumed = Run(device, 1, **options)
    for target, state in zip((resumed.model, resumed.optimizer), torch.load(file, weights_only=True), strict=True):
        target.load_state_dict(state)
    assert resumed.train(range(30, 35)) == run.train(range(30, 35))
    torch.testing.assert_close(resumed.model.state_dict(), run.model.state_dict(), rtol=0, atol=0)
