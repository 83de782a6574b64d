"""Trains and scores the demo's model, and keeps its checkpoint."""

import os
import pickle
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import opspack
from opspack.demo.data import Batch, Samples
from opspack.runtime import cpu
from opspack.runtime.sources import CompilerMissingError

LEARNING_RATE = 0.02
_CHECKPOINT_FORMAT = 1


class CheckpointError(ValueError):
    """The checkpoint cannot be read or written."""


def auc(scores: Tensor, clicks: Tensor) -> float:
    """The chance that a click scores above a non-click; a tie counts half."""
    others, own = scores[clicks == 0].sort().values, scores[clicks == 1]
    below = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
    return int(below.sum()) / (2 * len(own) * len(others))


@torch.no_grad()
def held_out_auc(model: nn.Module, samples: Samples) -> float:
    model.eval()
    scores = [model(*samples.batch(part)[:2]).cpu() for part in samples.held_out.split(16 * Run.batch_size)]
    model.train()
    return auc(torch.cat(scores), samples.clicks[samples.held_out])


def _compiled(loss: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    backend = "inductor"
    if device.type == "cpu":
        try:
            cpu.version()
        except CompilerMissingError as error:
            warnings.warn(f"the demo runs without Inductor, because {error}", stacklevel=1)
            backend = "aot_eager"
    return torch.compile(loss, fullgraph=True, dynamic=True, backend=backend)


class Run:
    """A model and its optimizers, which pick up from `checkpoint` if it exists."""

    batch_size = 1024

    def __init__(self, model: nn.Module, samples: Any, checkpoint: Path) -> None:
        self.model, self.samples, self.checkpoint = model.to(samples.device), samples, checkpoint
        tables = [part.weight for part in model.modules() if isinstance(part, opspack.EmbeddingDict)]
        others = [parameter for parameter in model.parameters() if not any(parameter is table for table in tables)]
        self.optimizers: list[torch.optim.Optimizer] = [torch.optim.Adagrad(others, lr=LEARNING_RATE)]
        if tables:
            self.optimizers.append(opspack.optim.Adagrad(tables, lr=LEARNING_RATE))
        self._loss = _compiled(self.loss, samples.device)
        self._step = opspack.graphed(self._train_step, self.optimizers) if tables else self._train_step
        self.epochs = 0
        self.rates: list[float] = []  # Samples a second, for each step.
        if checkpoint.exists():
            self._load()
            print(f"Resumed from the checkpoint of epoch {self.epochs}")

    @staticmethod
    def loss(model: nn.Module, *batch: Any) -> Tensor:
        dense, features, clicks = batch
        return F.binary_cross_entropy_with_logits(model(dense, features), clicks)

    def report(self) -> str:
        """How the model does on the held-out samples."""
        return f"AUC {held_out_auc(self.model, self.samples):.4f}"

    def _train_step(self, batch: Batch) -> Tensor:
        loss = self._loss(self.model, *batch)
        loss.backward()
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss

    def train(self, epochs: int) -> None:
        """Goes on until `epochs` are done, and saves after each."""
        training = self.samples.training
        while self.epochs < epochs:
            order = training[torch.randperm(len(training), generator=torch.Generator().manual_seed(self.epochs))]
            self.epochs += 1
            losses = []
            for part in tqdm(
                order.tensor_split(-(-len(order) // self.batch_size)), f"Epoch {self.epochs}", leave=False
            ):
                start = time.perf_counter()
                losses.append(self._step(self.samples.batch(part)).item())
                self.rates.append(len(part) / (time.perf_counter() - start))
            opspack.check()
            self._save()
            print(f"Epoch {self.epochs}: loss {statistics.fmean(losses):.4f}, held-out {self.report()}", flush=True)

    def _save(self) -> None:
        draft = self.checkpoint.with_name(f"{self.checkpoint.name}.{os.getpid()}.tmp")
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        state = {"model": self.model.state_dict(), "optimizers": optimizers, "epochs": self.epochs}
        try:
            draft.parent.mkdir(parents=True, exist_ok=True)
            torch.save({"format_version": _CHECKPOINT_FORMAT, **state}, draft)
            draft.replace(self.checkpoint)
        except (OSError, RuntimeError) as error:
            if draft.exists():
                draft.unlink()
            raise CheckpointError(f"{self.checkpoint} cannot be written ({error}); pass another --checkpoint") from None

    def _load(self) -> None:
        try:
            state = torch.load(self.checkpoint, map_location="cpu", weights_only=True)
            if state["format_version"] != _CHECKPOINT_FORMAT:
                raise ValueError(f"format version {state['format_version']}")
            self.model.load_state_dict(state["model"])
            for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(saved)
            self.epochs = state["epochs"]
        except (OSError, EOFError, LookupError, TypeError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
            cause = " ".join(str(error).split())[:200]
            raise CheckpointError(
                f"{self.checkpoint} is not a checkpoint of this model and data ({cause}); pass another --checkpoint"
            ) from None
