"""Lets `graphed` capture on the CPU: `tests.graphs` stands in for CUDA graphs, and the emulator stages the batch."""

import contextlib

import pytest
import torch

from opspack.capture import guards, inputs, recording, rehearsal, step
from opspack.runtime import cuda, faults
from tests import emulator, graphs


class _StandIn:
    turn = aside = staticmethod(contextlib.nullcontext)

    def __init__(self, device):
        self.device = device

    def upload(self, tensors):
        return tensors

    @contextlib.contextmanager
    def capturing(self):
        with graphs.capture("cpu") as graph:
            yield graph.cut


@pytest.fixture
def device(device, monkeypatch):
    if device == "cpu":
        graphs.install(monkeypatch, device)
        monkeypatch.setattr(step, "Gpu", _StandIn)
        monkeypatch.setattr(step._Graphed, "_device", lambda *_: torch.device("cpu"))
        monkeypatch.setattr(cuda, "load_kernel", emulator.load_kernel)
        monkeypatch.setattr(step, "is_library", lambda module: module == graphs.__name__ or guards.is_library(module))
        fill = inputs.Inputs.fill
        monkeypatch.setattr(inputs.Inputs, "fill", lambda *args: (fill(*args), faults.poll_thread()))
        states = rehearsal._random_states
        monkeypatch.setattr(rehearsal, "_random_states", lambda: states() | {"torch's CPU generator": None})
    return device


@pytest.fixture
def replays(monkeypatch):
    """The recording of each replay so far."""
    seen, replay = [], recording.Recording.replay
    monkeypatch.setattr(recording.Recording, "replay", lambda self: (seen.append(self), replay(self))[1])
    return seen
