"""A parameter group that mirrors its hyperparameters on the device."""

import math
from typing import Any

import torch
from torch import Tensor

from opspack.tbe.ops import new_settings
from opspack.tbe.rules import SETTINGS

_OPTIONS = ("lr", "eps", "betas", "weight_decay", "decoupled_weight_decay", "momentum", "eta", "max_norm")


class Group(dict[str, Any]):
    """An entry of `param_groups`.

    Kernels read hyperparameters from a device tensor, since a Python number would be frozen in a CUDA graph. Replaying
    a graph runs no `step()`, so it is the assignment, by a scheduler or by hand, that sends a new value.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._mirrors: dict[torch.device, tuple[Tensor, list[float | None]]] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value)
        if key in _OPTIONS:
            self._send()

    def update(self, *args: Any, **kwargs: Any) -> None:
        super().update(*args, **kwargs)
        self._send()

    def __ior__(self, other: Any) -> "Group":  # type: ignore[override, misc]
        self.update(other)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (dict(self),)

    def settings(self, device: torch.device) -> Tensor:
        """The settings tensor on `device`, up to date."""
        if device in self._mirrors and None not in self._mirrors[device][1]:
            return self._mirrors[device][0]  # Only tensors can change without an assignment.
        return self._refresh(device)

    def _refresh(self, device: torch.device) -> Tensor:
        if device not in self._mirrors:
            self._mirrors[device] = new_settings(device), [0.0] * len(SETTINGS)
        tensor, sent = self._mirrors[device]
        decay = self.get("weight_decay", 0.0)
        decays = (0.0, decay) if self.get("decoupled_weight_decay") else (decay, 0.0)
        betas = self.get("betas", (self.get("momentum", 0.0), 0.0))
        limits = self.get("eta", 0.0), self.get("max_norm") or math.inf
        for i, value in enumerate((self["lr"], self.get("eps", 0.0), *betas, *decays, *limits)):
            if isinstance(value, Tensor):  # It may have changed in place, unseen.
                _refuse_frozen(value, device)
                tensor[i].fill_(value.detach().reshape(()))
                sent[i] = None
            elif value != sent[i]:
                tensor[i].fill_(value)
                sent[i] = value
        if isinstance(betas, list):  # It too may change in place.
            sent[SETTINGS.index("beta1")] = None
        return tensor

    def _send(self) -> None:
        for device in self._mirrors:
            self._refresh(device)


def _refuse_frozen(value: Tensor, device: torch.device) -> None:
    if device.type == "cuda" and value.is_cpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"a hyperparameter is the CPU tensor {value}, which a CUDA graph would freeze; "
            f"pass a Python float, or a tensor on {device}"
        )


def check_options(options: dict[str, Any]) -> None:
    for name in "lr", "eps", "weight_decay", "momentum", "eta":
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
