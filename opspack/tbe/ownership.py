"""Whether a gradient that waits for the optimizer may keep a tensor, or must copy it.

Autograd hands one output gradient to many nodes, and a dense parameter may take it as its `.grad`, which a
`GradScaler`, clipping or the next backward then changes in place. Version counters miss some of those writes. So a
tensor is kept only if no other tensor uses its storage.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opspack.runtime import pages, private
from opspack.runtime.private import outside_dynamo
from opspack.runtime.tracing import refuse_batched_grads

_PRIVATE = "_opspack_private"
WATCHED_BYTES = (512 << 10, 8 << 20)
"""On the CPU, and on a GPU. Copying a smaller gradient takes less time than the Python that could save the copy."""


@functools.cache
def _users_when_alone() -> int:
    return private.storage_users(torch.empty(1, device="cpu"))


def is_alone(alias: Tensor) -> bool:
    """Whether nothing else can write to the memory of `alias`, a tensor that only the caller holds.

    A storage that cannot be resized belongs to someone else, such as NumPy or a compiled function's CUDA graph.
    """
    return private.storage_users(alias) == _users_when_alone() and alias.untyped_storage().resizable()


def _has_other_hooks(node: Any) -> bool:
    """They would be handed the alias itself, and might keep it. Only a handle shows a node's hooks."""
    if not hasattr(node, "prehooks"):
        return True
    with node.register_hook(id) as handle:
        return len(node.prehooks.hooks_dict_ref()) > 1 or len(handle.hooks_dict_ref()) > 1


@outside_dynamo
def _make_private(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor, ...] | None:
    (gradient,) = gradients
    if type(gradient) is not Tensor or torch.is_grad_enabled() or private.is_legacy_batched(gradient):
        return None
    if _has_other_hooks(private.current_node()):
        return None
    alias = gradient.detach()
    setattr(alias, _PRIVATE, True)
    return (alias,)


def watch(node: Any, output: Tensor) -> None:
    """Has autograd drop its own reference to the node's output gradient, so that the storage's count tells the rest."""
    on_gpu = output.is_cuda
    if output.nbytes >= WATCHED_BYTES[on_gpu] or (on_gpu and torch.cuda.is_current_stream_capturing()):
        node.prehooks = node.register_prehook(_make_private)


def owned(gradient: Tensor) -> Tensor:
    """The output gradient that a watched node was given, or a copy of it if anything else could change it."""
    if (
        getattr(gradient, _PRIVATE, False)
        and gradient.stride(1) == 1
        and not private.dispatch_modes()  # A mode may hold the tensor itself.
        and is_alone(gradient)
    ):
        return gradient
    refuse_batched_grads((gradient,))
    return pages.clone(gradient.detach())
