"""`@operator`: makes a launcher an op in `torch.ops.opspack`, and calls it by the shortest way that is right.

| Caller | Way |
|---|---|
| Eager code that nothing observes | The launcher's plan, inside a bare `autograd.Function` if a gradient is needed |
| A mode, a transform, a profiler, a tensor subclass, export | The `custom_op`, and so the dispatcher |
| A compiled graph | A twin of the op in `torch.ops.opspack_graph`, which lacks `custom_op`'s Python wrappers |

The twin has no autograd and raises no version, so only a graph in which both are already settled may call it.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch import Tensor

from opspack.runtime import private
from opspack.runtime.eager import refuse_tangents, unobserved
from opspack.runtime.plans import runner
from opspack.runtime.plans.recorder import Planned
from opspack.runtime.plans.tape import current
from opspack.runtime.private import outside_dynamo, pytree
from opspack.runtime.tracing import refuse_batched_grads

P = ParamSpec("P")
R = TypeVar("R")

_SCALARS = frozenset([int, float, bool, str, torch.dtype, type(None)])
_TWINS = torch.library.Library("opspack_graph", "DEF")
_is_dynamo_compiling = torch.compiler.is_dynamo_compiling

LAUNCHERS: dict[str, Callable[..., Any] | None] = {}
"""The function of each op, by `namespace::name`, or `None` if it waits for the GPU."""


class Operator(Generic[P, R]):
    """Call it with positional arguments. `operator` describes the options."""

    def __init__(
        self, name: str, body: Callable[P, R], fake: Callable[..., Any], mutates: Sequence[str], waits: bool, pure: bool
    ) -> None:
        namespace, _, name = name.rpartition("::")
        self._name, self._mutated = name, [list(inspect.signature(body).parameters).index(own) for own in mutates]
        planned = Planned(body) if pure and not waits else None
        self._table = runner.NO_PLANS if planned is None else planned.table
        self._run: Callable[..., R] = planned or body
        self._fused: Callable[..., Any] | None = None
        qualified = f"{namespace or 'opspack'}::{name}"
        LAUNCHERS[qualified] = None if waits else body
        tags = [torch.Tag.cudagraph_unsafe] if waits else []
        schema = torch.library.infer_schema(body, mutates_args=mutates)

        @outside_dynamo
        def run(*args: Any) -> R:
            return self._run(*args)

        self.definition = torch.library.custom_op(qualified, run, mutates_args=mutates, schema=schema, tags=tags)
        self.definition.register_fake(fake)
        self.definition.register_torch_dispatch(private.FunctionalTensorMode, self._in_graph)
        self._with_grad: Callable[..., R] = self.definition
        _TWINS.define(name + schema, tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides, *tags])
        _TWINS.impl(name, run, "CompositeExplicitAutograd")
        _TWINS.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"opspack_graph::{name}", fake, lib=_TWINS)

    def __call__(self, *args: P.args, **_: P.kwargs) -> R:
        if _is_dynamo_compiling():
            if private.in_forward_ad():
                refuse_tangents(*pytree.tree_leaves(args))
            return self.definition(*args)
        result: Any = None
        try:
            result = runner.run_eagerly(self._table, args)
        finally:  # A plan that raises for bad data may have written the rest.
            if self._mutated and type(result) is not runner.Miss:
                self._raise_versions(args)
        return self._call_after(result, args) if type(result) is runner.Miss else result

    @outside_dynamo
    def _call_after(self, miss: runner.Miss, args: tuple[Any, ...]) -> R:
        if miss is runner.UNUSUAL and (miss := _judge(args)) is runner.UNUSUAL:
            return self.definition(*args)
        if self._mutated and current.tape is None:
            self._raise_versions(args)
        if miss is not runner.NEEDS_GRAD:
            return self._run(*args)
        if not self._mutated:
            return self._with_grad(*args)
        with torch.no_grad():
            return self._run(*args)

    def _raise_versions(self, args: tuple[Any, ...]) -> None:
        for number in self._mutated:
            if (written := args[number]) is not None:
                private.increment_version(written if isinstance(written, list | tuple) else (written,))

    def register_autograd(self, backward: Callable[..., tuple[Any, ...]], setup_context: Callable[..., None]) -> None:
        """As for a `custom_op`. The gradients of a list of results come as one list.

        If the first argument is a list of tensors, they are differentiable too; those of other lists are not.
        """
        self.definition.register_autograd(backward, setup_context=setup_context)
        schema, run = private.schema_of(self.definition), self._run
        takes_list, gives_list = (isinstance(own[0].type, torch.ListType) for own in (schema.arguments, schema.returns))
        count = len(schema.arguments)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = run(*inputs[:count])
            setup_context(ctx, inputs[:count], output)
            return tuple(output) if gives_list else output  # type: ignore[arg-type]

        @outside_dynamo
        def flat_backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
            refuse_batched_grads(grads)
            results = backward(ctx, list(grads)) if gives_list else backward(ctx, *grads)
            flat = [None if type(result) is list else result for result in results]
            return *flat, *(results[0] if takes_list else ())

        methods = {"forward": staticmethod(forward), "backward": staticmethod(flat_backward)}
        apply = private.bare_apply(type(self._name, (torch.autograd.Function,), methods))

        def apply_to_lists(*args: Any) -> Any:
            """Autograd sees only tensors that are arguments themselves."""
            output = apply(*args, *(args[0] if takes_list else ()))
            return list(output) if gives_list else output

        self._with_grad = apply_to_lists if takes_list or gives_list else apply

    def fuse_with(self, body: Callable[..., Any]) -> None:
        """Compiled graphs get `body` in the op's place, so that Inductor fuses it, unless it returns `None`.

        This happens below autograd, so the op's own backward formula is kept.
        """
        self._fused = body

    def _in_graph(self, mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """AOTAutograd meets the op. Tensor subclasses come first, and bring it here again with what they hold."""
        subclasses = pytree.tree_any_only(Tensor, private.is_traced_subclass, args)
        if not subclasses and private.decomposes_ops():
            with mode:
                if self._fused is not None and (result := self._fused(*args, **kwargs)) is not None:
                    return result
            op = getattr(torch.ops.opspack_graph, self._name).default
        return mode.__torch_dispatch__(op, types, args, kwargs)


def _judge(args: tuple[Any, ...]) -> runner.Miss:
    """What the runner would say, for where there is none, or it cannot take these arguments."""
    if current.tape is not None:  # The op is part of another launcher.
        return runner.DIRECT
    tensors: list[Tensor] = []
    plain = _collect(args, tensors)
    refuse_tangents(*tensors)
    if not (plain and tensors and unobserved(*tensors) and all(map(_is_ordinary, tensors))):
        return runner.UNUSUAL
    needs_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return runner.NEEDS_GRAD if needs_grad else runner.DIRECT


def _collect(args: Sequence[Any], tensors: list[Tensor]) -> bool:
    """Adds the tensors among `args`. It is false if the dispatcher must convert or refuse another argument."""
    plain = True
    for arg in args:
        if isinstance(arg, Tensor):
            tensors.append(arg)
        elif type(arg) not in _SCALARS:
            plain &= isinstance(arg, list | tuple) and _collect(arg, tensors)
    return plain


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        not (tensor.is_neg() or tensor.is_conj() or private.is_zero_tensor(tensor)) and tensor.layout is torch.strided
    )


def operator(
    name: str, fake: Callable[..., Any], *, mutates: Sequence[str] = (), waits: bool = False, pure: bool = True
) -> Callable[[Callable[P, R]], Operator[P, R]]:
    """Defines `torch.ops.opspack.<name>`, with the schema of the function's annotations.

    Args:
        name: it may start with another namespace and `::`.
        fake: its fake kernel, from `meta`.
        mutates: the arguments that it writes to. Such an op has no gradient; its public function refuses one.
        waits: whether it waits for the GPU. Then it is kept out of CUDA graphs, and has no plans.
        pure: whether the function is a launcher as `planned` requires. If not, it runs at each call, and hands what
            else it depends on, as arguments, to a `planned` function.
    """
    return lambda body: Operator(name, body, fake, mutates, waits, pure)
