"""Shows a module's method to `fx.symbolic_trace` as one call, since its checks need real shapes."""

from typing import Any

import torch
from torch import nn
from torch.fx import Proxy

from opspack.runtime.private import is_fx_symbolic_tracing, pytree


def is_tracing() -> bool:
    return not torch.compiler.is_dynamo_compiling() and is_fx_symbolic_tracing()


def call(module: nn.Module, method: str, *arguments: Any) -> Any:
    """Runs or records `method`. A traced model is traced again as it is unpickled."""
    node = _record(module, method, *arguments)
    return getattr(module, method)(*arguments) if node is None else node


@torch.fx.node.has_side_effect
def call_in_place(module: nn.Module, method: str, *arguments: Any) -> None:
    if _record(module, method, *arguments, in_place=True) is None:
        getattr(module, method)(*arguments)


def _record(module: nn.Module, method: str, *arguments: Any, in_place: bool = False) -> Any:
    """A node that calls `method` of the module itself, or `None` if nothing that it reads is being traced.

    So the traced model keeps the module, with its cache and its state dict. The module needs the property `_fx_root`,
    by which the graph reaches it when it is the root.
    """
    if not is_tracing():
        return None
    proxy = next((argument for argument in pytree.tree_leaves(arguments) if isinstance(argument, Proxy)), None)
    if proxy is None and not isinstance(proxy := module.weight, Proxy):  # type: ignore[assignment]
        return None
    tracer: Any = proxy.tracer
    owner = tracer.create_proxy("get_attr", tracer.path_of_module(module) or "_fx_root", (), {})
    return tracer.create_proxy("call_function", call_in_place if in_place else call, (owner, method, *arguments), {})
