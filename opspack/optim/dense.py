"""The step on dense parameters: one op for all those of a group that lie on one device."""

from collections import defaultdict

import torch
from torch import Tensor

from opspack.meta import optim as meta
from opspack.optim import kernels
from opspack.optim.kernels import Options, Parameter
from opspack.runtime import private
from opspack.runtime.dispatch import Backends
from opspack.runtime.eager import unobserved
from opspack.runtime.operators import operator
from opspack.tbe.layout import FLOATS

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_update = Backends(kernels.update_on_cuda, kernels.update_on_cpu, kernels.update_by_formula)


def _run(parameters: list[Parameter], options: Options) -> None:
    alike, others, addresses = defaultdict(list), [], set()
    for parameter in parameters:
        weight, grad, _, entry = parameter
        # Parameters on the same memory would race in one launch.
        if entry is not None and weight.is_contiguous() and (address := weight.data_ptr()) not in addresses:
            addresses.add(address)
            alike[weight.dtype, grad.dtype].append(parameter)
        else:
            others.append(parameter)
    for dtypes, own in alike.items():
        if all(dtype in FLOATS for dtype in dtypes):
            _update(options.settings.device, own, options)
        else:
            others += own
    if others:
        kernels.update_by_formula(others, options)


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
    each, parameters = len(states) // max(len(weights), 1), []
    for number, (weight, grad) in enumerate(zip(weights, grads, strict=True)):
        buffers = states[number * each : (number + 1) * each]
        parameters.append(Parameter(weight, grad.contiguous(), buffers, kernels.entry_for(weight, buffers, rule)))
    _run(parameters, options)


def update(parameters: list[Parameter], options: Options) -> None:
    """Unless something would see the op, this runs its body, since its checks take longer than the kernels."""
    plain = []
    for parameter in parameters:
        if type(parameter.weight) in _PLAIN_TYPES and type(parameter.grad) in _PLAIN_TYPES:
            plain.append(parameter)
        else:  # A subclass knows the formula's ops, and not ours.
            kernels.update_by_formula([parameter], options)
    weights, states = [own.weight for own in plain], [buffer for own in plain for buffer in own.buffers]
    if unobserved(options.settings):
        private.increment_version(weights + states)
        _run(plain, options)
    elif plain:
        with torch.no_grad():
            update_(weights, states, [own.grad for own in plain], *options)
