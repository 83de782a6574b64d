"""CUDA graphs, and a stand-in for them on the CPU that records ops and replays them on the same tensors."""

import contextlib
import functools
import gc
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from opspack.runtime import faults, graphs

_WAITING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
_numbers = itertools.count(1)
_capturing = [0]
reported = []
"""The fault codes that replays of the stand-in have reported."""


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented
        assert op not in _WAITING, f"{op} waits for the device"
        kwargs = kwargs or {}
        given = {**dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)), **kwargs}
        written = [given.get(a.name) for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
        undeclared = [given.get("running_mean"), given.get("running_var")]
        self.overwritten += [(t.data, t.detach().clone()) for t in tree_leaves([written, undeclared]) if t is not None]
        result = op(*args, **kwargs)
        in_place = written and all(own.alias_info for own in op._schema.returns)
        outputs = [] if in_place else [t.data for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        if written or (outputs and not (op.is_view and torch._C._is_alias_of(outputs[0], args[0]))):
            self.calls.append((op, *tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs)), outputs))
        return result

    def replay(self):
        _replay(self.calls)

    def cut(self):
        """Ends this capture and begins another. Returns the replay of the first."""
        calls, self.calls = self.calls, []
        _capturing[0] = next(_numbers)
        return functools.partial(_replay, calls)


@torch.no_grad()
def _replay(calls):
    for op, args, kwargs, outputs in calls:
        for output, value in zip(outputs, tree_leaves(op(*args, **kwargs)), strict=False):
            output.copy_(value)


@contextlib.contextmanager
def capture(device):
    """Gives an object with `replay()`. As on a GPU, the capture itself changes no tensor that existed before."""
    if device == "cuda":
        gc.disable()  # A graph that is destroyed during a capture spoils it.
        try:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                yield graph
        finally:
            gc.enable()
        return
    recording = _Recording()
    _capturing[0] = next(_numbers)
    try:
        with recording:
            yield recording
    finally:
        _capturing[0] = 0
        for tensor, before in reversed(recording.overwritten):
            tensor.copy_(before)
    reported.clear()


@torch.library.custom_op("opspack_tests::report_if", mutates_args=())
def _report_if(flag: torch.Tensor, code: int) -> torch.Tensor:
    if flag:
        reported.append(code)
    return flag.clone()


def _lasting(values, device, dtype=torch.float32):
    with _disable_current_modes():
        return torch.tensor(values, dtype=dtype)


def check():
    """As `opspack.check`."""
    faults.check()
    while reported:
        faults.report(reported.pop(), 0, 0)


def install(monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(graphs, "capture_id", lambda device: _capturing[0])
        monkeypatch.setattr(graphs, "lasting", _lasting)
        monkeypatch.setattr(graphs, "report_if", _report_if)
