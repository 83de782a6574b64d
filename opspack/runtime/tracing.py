"""Shows a public function to `fx.symbolic_trace` and `torch.jit.trace` as one call, and refuses transforms by name.

Neither tracer can follow a function's body: fx has no shapes, and jit would freeze each size that reaches an op.
"""

import functools
import inspect
import json
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.fx import Proxy

from opspack.runtime import private
from opspack.runtime.eager import refuse_tangents
from opspack.runtime.private import pytree

P = ParamSpec("P")
R = TypeVar("R")

_VERSION = 1  # Of a call's description, which `torch.jit.save` stores.
_VMAP_FAILURES = ("Batching rule not implemented", "vmap: ")
_GRAD_FAILURES = ("In order to use an autograd.Function with functorch", "Cannot access storage of TensorWrapper")
_HOLD_NO_PROXY = frozenset([Tensor, int, float, bool, str, type(None)])

_functions: dict[str, Callable[..., Any]] = {}
_results: dict[str, tuple[list[bool], pytree.TreeSpec]] = {}
"""For each described call, which of its results are not `None`, and how they are nested."""


def traceable(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that changes no argument, and returns new tensors."""
    _functions[function.__name__] = function
    return _wrap(function, whole_in_jit=True)


def fx_leaf(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that hands no size to its op, so that jit may record that op."""
    return _wrap(function, whole_in_jit=False)


def in_place(function: Callable[P, R]) -> Callable[P, R]:
    """An `fx_leaf` that changes an argument, and so is never dead code."""
    return torch.fx.node.has_side_effect(fx_leaf(function))


def _wrap(function: Callable[P, R], whole_in_jit: bool) -> Callable[P, R]:
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Any:
        if torch.compiler.is_compiling():
            if private.in_forward_ad():
                refuse_tangents(*pytree.tree_leaves((args, kwargs)))
            return function(*args, **kwargs)
        if private.in_forward_ad():  # Dynamo may have given up on this frame, and yet compile the op's check.
            private.disable_dynamo(refuse_tangents)(*pytree.tree_leaves((args, kwargs)))
        if (proxy := _find_proxy(args, kwargs)) is not None:
            return proxy.tracer.create_proxy("call_function", wrapper, args, kwargs)
        if whole_in_jit and private.is_jit_tracing():
            return _record(function, args, kwargs)
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            if private.in_transform():
                _refuse_transform(function.__name__, error)
            raise

    # Dynamo keeps its graphs, and counts them against its limit, for each code object.
    wrapper.__code__ = wrapper.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(wrapper)


def _refuse_transform(name: str, error: RuntimeError) -> None:
    """Names the cure, if `error` is torch's own for a transform that an op lacks."""
    if str(error).startswith(_VMAP_FAILURES):
        message = f"torch.vmap cannot batch this call of {name}; call it in a loop, or on one larger batch"
        raise NotImplementedError(message) from error
    if str(error).startswith(_GRAD_FAILURES):
        message = f"torch.func cannot differentiate {name}; use backward() or autograd.grad"
        raise NotImplementedError(message) from error


def _find_proxy(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Proxy | None:
    for argument in (*args, *kwargs.values()) if kwargs else args:
        if type(argument) in _HOLD_NO_PROXY:
            continue
        for item in argument if isinstance(argument, (list, tuple)) else (argument,):
            if isinstance(item, Proxy):
                return item
    return None


def _record(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Records one op, which calls `function` anew whenever the trace runs."""
    signature, name = inspect.signature(function), function.__name__
    tensors: list[Tensor] = []

    def describe(parameter: str, value: object) -> dict[str, int]:
        if not isinstance(value, Tensor):
            raise NotImplementedError(
                f"torch.jit.trace cannot record {parameter}={value!r} of {name}; use torch.compile or torch.export"
            )
        tensors.append(value)
        # While tracing, a size such as `x.shape[0]` is a tensor.
        return {"tensor" if "Tensor" in str(signature.parameters[parameter].annotation) else "number": len(tensors) - 1}

    described = {
        parameter: json.loads(json.dumps(value, default=functools.partial(describe, parameter)))
        for parameter, value in signature.bind(*args, **kwargs).arguments.items()
    }
    call = json.dumps([_VERSION, name, described])
    results = iter(torch.ops.opspack.traced_call(tensors, call))
    present, nesting = _results[call]
    return pytree.tree_unflatten([next(results) if there else None for there in present], nesting)


def _replay(tensors: list[Tensor], call: str) -> list[Tensor]:
    version, name, described = json.loads(call)
    if version != _VERSION or name not in _functions:
        raise RuntimeError(f"this trace calls {name} as a later opspack recorded it; upgrade opspack, or trace again")

    def restore(value: Any) -> Any:
        if isinstance(value, dict):
            return tensors[value["tensor"]] if "tensor" in value else tensors[value["number"]].tolist()
        return [restore(item) for item in value] if isinstance(value, list) else value

    results, nesting = pytree.tree_flatten(_functions[name](**{key: restore(v) for key, v in described.items()}))
    _results[call] = [result is not None for result in results], nesting
    return [result for result in results if result is not None]


torch.library.define("opspack::traced_call", "(Tensor[] tensors, str call) -> Tensor[]")
torch.library.impl("opspack::traced_call", "CompositeImplicitAutograd", _replay)


def refuse_batched_grads(grads: tuple[Tensor, ...]) -> None:
    """Autograd's own, older vmap hands a backward formula tensors that have no memory."""
    for grad in grads:
        if grad is not None and private.is_legacy_batched(grad):
            raise NotImplementedError(
                "opspack's ops take one gradient at a time; leave out is_grads_batched=True and vectorize=True"
            )
