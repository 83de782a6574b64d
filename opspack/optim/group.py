"""A parameter group that mirrors its hyperparameters on the device."""

import contextlib
import math
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from opspack.runtime import graphs, private
from opspack.tbe.ops import new_settings
from opspack.tbe.rules import SETTINGS

_OPTIONS = ("lr", "eps", "betas", "weight_decay", "decoupled_weight_decay", "momentum", "eta", "max_norm")
# Options of `torch.optim` that would change the rule. A group that sets one would otherwise be trained without it.
_STOCK_OPTIONS = (
    *("momentum", "nesterov", "dampening", "maximize", "amsgrad"),
    *("lr_decay", "initial_accumulator_value", "differentiable"),
)
_MISSING = object()


class _Mirror:
    """The hyperparameters on one device. They change in order with the steps that read them, on any stream."""

    def __init__(self, device: torch.device) -> None:
        self.tensor = new_settings(device)
        self.sent: list[float | None] = [0.0] * len(SETTINGS)
        # That of the last step. Replays may run on any, so after a capture it is `None` and the current one serves.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def note_step(self) -> None:
        if self._stream is None:
            return
        device = self.tensor.device
        if graphs.capture_id(device):
            self._stream = None
        elif self._stream.cuda_stream != private.raw_stream(device.index):
            stream = torch.cuda.current_stream(device)
            stream.wait_stream(self._stream)
            self._stream = stream

    def send(self, values: Iterable[float | Tensor]) -> None:
        device = self.tensor.device
        stream = None if self._stream is None or graphs.capture_id(device) else self._stream
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream):
            for i, value in enumerate(values):
                if isinstance(value, Tensor):  # It may have changed in place, unseen.
                    _refuse_frozen(value, device)
                    self.tensor[i].fill_(value.detach().reshape(()))
                    self.sent[i] = None
                elif value != self.sent[i]:
                    self.tensor[i].fill_(value)
                    self.sent[i] = value


class Group(dict[str, Any]):
    """An entry of `param_groups`. It stays equal to the dict that it was made from, which torch would use itself.

    Kernels read hyperparameters from a device tensor, since a Python number would be frozen in a CUDA graph. Replaying
    a graph runs no `step()`, so it is the assignment, by a scheduler or by hand, that sends a new value.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._source = options
        self._mirrors: dict[torch.device, _Mirror] = {}
        self.checked = False  # Since the last change.

    def __getitem__(self, key: str) -> Any:
        return self._source[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self.update({key: value})

    def __delitem__(self, key: str) -> None:
        del self._source[key]
        super().pop(key, None)

    def pop(self, key: str, *default: Any) -> Any:
        super().pop(key, None)
        return self._source.pop(key, *default)

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self._source:
            self[key] = default
        return self[key]

    def update(self, *args: Any, **kwargs: Any) -> None:
        changes = dict(*args, **kwargs)
        super().update(changes)
        self._source.update(changes)
        self.checked = False
        if not changes.keys().isdisjoint(_OPTIONS):
            for mirror in self._mirrors.values():
                self._send(mirror)

    def __ior__(self, other: Any) -> "Group":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (dict(self._source),)

    def follow(self) -> None:
        """Takes over what was assigned to the dict that it was made from."""
        if changes := {key: value for key, value in self._source.items() if self.get(key, _MISSING) is not value}:
            self.update(changes)

    def before_replay(self, options: Iterable[str]) -> str:
        """Brings the settings up to date, and describes what of `options` a CUDA graph has frozen."""
        for device in self._mirrors:
            self.settings(device)
        switches = [bool(self.get(name)) for name in ("max_norm", "momentum")]
        return repr([*switches, *(self.get(name) for name in options if name not in _OPTIONS)])

    def settings(self, device: torch.device) -> Tensor:
        """The settings tensor on `device`, up to date, for a step on the current stream."""
        if (mirror := self._mirrors.get(device)) is None:
            with torch.inference_mode(False):
                self._send(mirror := _Mirror(device))
            self._mirrors[device] = mirror
        mirror.note_step()
        if None in mirror.sent:  # Only tensors and lists can change without an assignment.
            self._send(mirror)
        return mirror.tensor

    def _send(self, mirror: _Mirror) -> None:
        decay = self.get("weight_decay", 0.0)
        decays = (0.0, decay) if self.get("decoupled_weight_decay") else (decay, 0.0)
        betas = self.get("betas", (self.get("momentum", 0.0), 0.0))
        limits = self.get("eta", 0.0), self.get("max_norm") or math.inf
        mirror.send((self["lr"], self.get("eps", 0.0), *betas, *decays, *limits))
        if isinstance(betas, list):
            mirror.sent[SETTINGS.index("beta1")] = None


def refuse_stock_options(group: dict[str, Any], known: Container[str], optimizer: str) -> None:
    for name in _STOCK_OPTIONS:
        if name not in known and group.get(name):
            raise NotImplementedError(
                f"a parameter group has {name}={group[name]!r}, which opspack.optim.{optimizer} does not apply; "
                "remove it, or give those parameters to a torch.optim optimizer"
            )


def _refuse_frozen(value: Tensor, device: torch.device) -> None:
    if device.type == "cuda" and value.is_cpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"a hyperparameter is the CPU tensor {value}, which a CUDA graph would freeze; "
            f"pass a Python float, or a tensor on {device}"
        )


def check_options(options: dict[str, Any]) -> None:
    for name in "lr", "eps", "weight_decay", "momentum", "eta", "initial_accumulator_value":
        value = options.get(name, 0.0)
        if not _is_number(value) or not value >= 0:
            raise ValueError(f"{name} must be one number, 0 or more, got {value!r}")
    for name in "max_gradient", "max_norm":
        if (value := options.get(name)) is not None and not (_is_number(value) and value > 0):
            raise ValueError(f"{name} must be one number above 0, or None for no limit, got {value!r}")
    betas = options.get("betas", (0.0, 0.0))
    if not isinstance(betas, tuple | list) or len(betas) != 2 or not all(_is_number(b) and 0 <= b < 1 for b in betas):
        raise ValueError(f"betas must be two numbers, each at least 0 and less than 1, got {betas!r}")


def _is_number(value: Any) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else hasattr(value, "__float__")
