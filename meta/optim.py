"""The fake kernel of the optimizers' step on dense parameters."""

import torch
from torch import Tensor

from opspack.tbe.rules import RULES, SETTINGS


def update(
    weights: list[Tensor],
    states: list[Tensor],
    grads: list[Tensor],
    settings: Tensor,
    factor: Tensor | None,
    skip: Tensor | None,
    rule: str,
    limit: float,
) -> None:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {list(RULES)}, got {rule!r}")
    each = 1 + len(RULES[rule].element_states) + len(RULES[rule].row_states)
    if (len(grads), len(states)) != (len(weights), each * len(weights)):
        raise ValueError(
            f"{rule} needs one of grads and {each} of states for each of the {len(weights)} weights, "
            f"got {len(grads)} and {len(states)}"
        )
    device = settings.device
    for number, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
        if grad.shape != weight.shape or not grad.device == weight.device == device:
            raise ValueError(
                f"weights[{number}] and its gradient must have one shape and lie on {device}, got "
                f"{list(weight.shape)} on {weight.device} and {list(grad.shape)} on {grad.device}"
            )
    for name, tensor, dtype, shape in (
        ("settings", settings, torch.float32 if device.type == "mps" else torch.float64, (len(SETTINGS),)),
        ("factor", factor, torch.float32, ()),
        ("skip", skip, torch.bool, ()),
    ):
        if tensor is None or (
            (tensor.dtype, tensor.shape, tensor.device) == (dtype, shape, device) and tensor.is_contiguous()
        ):
            continue
        raise ValueError(
            f"{name} must be a contiguous {dtype} tensor of shape {list(shape)} on {device}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)} on {tensor.device}"
        )
