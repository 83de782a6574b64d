"""The step on dense parameters: one op for all those of a group that lie on one device."""

from collections import defaultdict

import torch
from torch import Tensor

from opspack.meta import optim as meta
from opspack.optim import kernels
from opspack.optim.kernels import Options, Parameter
from opspack.runtime.dispatch import Backends
from opspack.runtime.operators import operator

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_update = Backends(kernels.update_on_cuda, kernels.update_on_cpu, kernels.update_by_formula)


@operator("dense_update_", meta.update, mutates=("weights", "states"), pure=False)
def update_(
    weights: list[Tensor],
    states: list[Tensor],
    grads: list[Tensor],
    settings: Tensor,
    factor: Tensor | None,
    skip: Tensor | None,
    rule: str,
    limit: float,
) -> None:
    """One step, unless `skip` is set, with the gradients multiplied by `factor` and then clamped to `limit`.

    `states` lists, for each weight in turn, its counters, the rule's states per element, then its state per row.
    """
    options = Options(settings, factor, skip, rule, limit)
    meta.update(weights, states, grads, *options)
    alike, others, addresses = defaultdict(list), [], set()
    each = len(states) // max(len(weights), 1)
    for number, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
        parameter = Parameter(weight, grad, states[number * each : (number + 1) * each])
        # Parameters on the same memory would race in one launch.
        if kernels.fits(parameter, options) and (address := weight.data_ptr()) not in addresses:
            addresses.add(address)
            alike[weight.dtype, grad.dtype].append(parameter)
        else:
            others.append(parameter)
    for parameters in alike.values():
        _update(settings.device, parameters, options)
    kernels.update_by_formula(others, options)


@torch.no_grad()
def update(parameters: list[Parameter], options: Options) -> None:
    """A tensor subclass knows the formula's ops, and not ours."""
    weights, states, grads = [], [], []
    for parameter in parameters:
        if type(parameter.weight) in _PLAIN_TYPES and type(parameter.grad) in _PLAIN_TYPES:
            weights.append(parameter.weight)
            grads.append(parameter.grad)
            states += parameter.buffers
        else:
            kernels.update_by_formula([parameter], options)
    if weights:
        update_(weights, states, grads, *options)
