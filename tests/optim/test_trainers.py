"""An epoch with a resume under Lightning and under Accelerate, against the unbroken run and against a dense model."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import opspack

pytestmark = pytest.mark.filterwarnings("error:.*into a dense tensor")

ROWS, DIM, STEPS, STOP, CLIP = {"user": 30, "item": 12}, 8, 6, 3, 0.5
_generator = torch.Generator().manual_seed(0)
BATCHES = [
    {
        "user": torch.randint(ROWS["user"], (5, 1), generator=_generator),
        "item": torch.randint(ROWS["item"], (5, 3), generator=_generator),
        "label": torch.randn(5, generator=_generator),
    }
    for _ in range(STEPS)
]


class Model(nn.Module):
    """`kind` is "dense", "combined" or "whole". Models of one `seed` start equal."""

    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        bags = nn.ModuleDict({name: nn.EmbeddingBag(rows, DIM, mode="sum") for name, rows in ROWS.items()})
        self.kind, self.head = kind, nn.Linear(DIM, 1)
        self.embedding = bags if kind == "dense" else opspack.EmbeddingDict.from_modules(bags)

    def forward(self, batch):
        if self.kind == "dense":
            user, item = (self.embedding[name](batch[name]) for name in ROWS)
        else:
            user, item = self.embedding({name: batch[name] for name in ROWS}).values()
        with torch.autocast("cpu", enabled=False):
            return (self.head(user * item)[:, 0] - batch["label"]).square().mean()

    def optimizers(self):
        ours = torch.optim if self.kind == "dense" else opspack.optim
        optimizer = ours.Adagrad(self.parameters(), 0.3, initial_accumulator_value=0.1)
        if self.kind == "combined":
            tables = ours.Adagrad(self.embedding.parameters(), 0.3, initial_accumulator_value=0.1)
            head = torch.optim.Adagrad(self.head.parameters(), 0.3, initial_accumulator_value=0.1)
            optimizer = ours.Combined(tables, head)
        return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def values(self):
        return [value.clone() for value in self.state_dict().values()]


def check(run, kind):
    """`run(model, batches, resume)` trains, saves, and returns the model's values."""
    dense, unbroken = (run(Model(own), BATCHES, False) for own in ("dense", kind))
    halfway = run(Model(kind), BATCHES[:STOP], False)
    resumed = run(Model(kind, seed=1), BATCHES[STOP:], True)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    torch.testing.assert_close(resumed, dense)
    assert not any(map(torch.equal, resumed, halfway))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", ["combined", "whole"])
def test_lightning(tmp_path, kind, scaled):
    lightning = pytest.importorskip("lightning.pytorch")

    class Module(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            optimizer, scheduler = self.model.optimizers()
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def run(model, batches, resume):
        path, scaler = tmp_path / "last.ckpt", torch.amp.GradScaler("cpu", init_scale=4)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1 + resume,
            gradient_clip_val=CLIP,
            plugins=[lightning.plugins.MixedPrecision("16-mixed", "cpu", scaler)] if scaled else None,
            default_root_dir=tmp_path,
            barebones=True,
        )
        trainer.fit(Module(model), DataLoader(batches, batch_size=None), ckpt_path=path if resume else None)
        trainer.save_checkpoint(path)
        return model.values()

    check(run, kind)


@pytest.mark.parametrize("kind", ["combined", "whole"])
def test_accelerate(tmp_path, kind):
    accelerate = pytest.importorskip("accelerate")

    def run(model, batches, resume):
        accelerator = accelerate.Accelerator(cpu=True)
        model, optimizer, scheduler = accelerator.prepare(model, *model.optimizers())
        if resume:
            accelerator.load_state(tmp_path)
        for batch in batches:
            accelerator.backward(model(batch))
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        accelerator.save_state(tmp_path)
        return model.values()

    check(run, kind)
