"""The private names of torch that opspack relies on. No other file has any.

A name that disappears is an error. `tests/runtime/test_private.py` checks each whose meaning could change in silence.
"""

import contextlib
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.fx._symbolic_trace import is_fx_symbolic_tracing as is_fx_symbolic_tracing
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch, _pytree

F = TypeVar("F", bound=Callable[..., Any])

pytree = _pytree
register_named_tuple = _pytree._register_namedtuple
LIBRARY = torch._C.__file__
"""The functions of all of torch's libraries are found through this one."""

# What would see an op.

TorchDispatchMode = _python_dispatch.TorchDispatchMode
dispatch_modes = torch._C._len_torch_dispatch_stack
is_in_dispatch_mode = _python_dispatch.is_in_torch_dispatch_mode
in_transform = torch._C._are_functorch_transforms_active
"""Whether one of `torch.func`'s transforms is running."""
is_jit_tracing = torch._C._is_tracing


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


OBSERVERS = (
    dispatch_modes,
    torch._C._is_torch_function_mode_enabled,
    in_transform,
    is_jit_tracing,
    torch._C._autograd._profiler_enabled,
    in_forward_ad,
)


@contextlib.contextmanager
def hidden_from_modes() -> Iterator[None]:
    with _python_dispatch._disable_current_modes(), torch._C.DisableTorchFunction():
        yield


# Tensors.

IMPLEMENTATION = "_cdata"
"""The attribute that has the address of a tensor's `TensorImpl`."""
tensors_from_handles = torch._C._aoti.alloc_tensors_by_stealing_from_void_ptrs
"""Takes over handles of the stable C interface, each in a capsule. The function for a single one leaks it."""
version: Callable[[Tensor], int] = operator.attrgetter("_version")
increment_version = torch._C._increment_version
"""Takes a sequence of tensors."""
has_storage = torch._C._has_storage
is_functional = torch._is_functional_tensor
is_zero_tensor = Tensor._is_zerotensor
is_legacy_batched = _functorch.is_legacy_batchedtensor
make_subclass = Tensor._make_subclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
multiply_each_ = torch._foreach_mul_
unscale_ = torch._amp_foreach_non_finite_check_and_unscale_


def storage_users(tensor: Tensor) -> int:
    """It rises by one for each tensor on the same storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


def nested_like(nested: Any, values: Tensor) -> Tensor:
    """Other values in the segments of a jagged tensor, with what it knows of their lengths. It never waits."""
    known = {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(values, nested.offsets(), **known)


def schema_of(op: Any) -> torch.FunctionSchema:
    """Of an overload, or of a `custom_op`."""
    return getattr(op, "_opoverload", op)._schema  # type: ignore[no-any-return]


parse_schema = torch._C.parse_schema

# Autograd.

current_node = torch._C._current_autograd_node


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def has_hooks(module: nn.Module, parameter: Tensor) -> bool:
    """Whether any runs around the module's forward or backward, or on the parameter's gradient."""
    around = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return any((*around, parameter._backward_hooks, parameter._post_accumulate_grad_hooks))


def in_compiled_autograd() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def after_backward(callback: Callable[[], None]) -> None:
    """Calls it as the running backward pass ends, unless that fails. A callback may add another."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, without its preparations for `torch.func`'s transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def in_func_grad() -> bool:
    return any(level.key() == _functorch.TransformType.Grad for level in _functorch.get_interpreter_stack() or ())


def requires_grad_at_any_level(tensor: Tensor) -> bool:
    """Of `torch.func`'s wrappers."""
    wrapped = _functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.requires_grad or (wrapped and requires_grad_at_any_level(_functorch.get_unwrapped(tensor)))


# The compiler. Unlike the public names for these, none imports Dynamo, which takes seconds.

check, check_value = torch._check, torch._check_value
disable_dynamo = torch._disable_dynamo
unchecked_index, unchecked_masked_index = torch.ops.aten._unsafe_index, torch.ops.aten._unsafe_masked_index
"""Gathers for which Inductor emits no device assert."""
is_traced_subclass = _python_dispatch.is_traceable_wrapper_subclass
SCALER_MODULE = "torch.amp.grad_scaler"
FRAGILE_MODULES = (SCALER_MODULE, "torch._inductor.cudagraph_trees")
"""An exception that passes through these leaves a `GradScaler`, or a function compiled with CUDA graphs, unusable."""


def called_while_tracing(function: F) -> F:
    """Dynamo calls `function` and takes its result for a constant, as for `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_dynamo(function: F) -> F:
    """Keeps Dynamo from compiling `function`, or what it calls, when C++ calls it back inside a compiled function.

    Unlike `disable_dynamo`, this costs nothing for each call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def decomposes_ops() -> bool:
    """While AOTAutograd traces: whether that is for a compiler, and not for export, which keeps our ops."""
    return bool(torch._functorch.config.decompose_custom_triton_ops)


def compile_ahead(module: Any, example: tuple[Any, Any], path: str, options: dict[str, Any]) -> None:
    """`aoti_compile_and_package`, for the module of an exported program, which may have been edited."""
    from torch._inductor import aot_compile
    from torch._inductor.package import package_aoti

    package_aoti(path, aot_compile(module, *example, options={**options, "aot_inductor.package": True}))  # type: ignore[arg-type]


OpOverload = torch._ops.OpOverload
HigherOrderOperator = torch._ops.HigherOrderOperator

# CUDA. A build for the CPU lacks these.

raw_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # type: ignore[assignment]
has_context: Callable[[int], bool] = getattr(torch._C, "_cuda_hasPrimaryContext", None)  # type: ignore[assignment]

# Modules.

MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_MODULE_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
members = operator.attrgetter("_modules", "_parameters", "_buffers", *_MODULE_HOOKS)
"""The dicts of a module that decide what a call does."""
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def has_hooks_around(module: nn.Module) -> bool:
    """Whether any runs around its forward."""
    return bool(module._forward_pre_hooks or module._forward_hooks)


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and persistent buffers."""
    buffers = {name: own for name, own in module._buffers.items() if name not in module._non_persistent_buffers_set}
    return {name: own for name, own in {**module._parameters, **buffers}.items() if own is not None}


# Optimizers, and DistributedDataParallel.

STEP_HOOKS = "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
LAST_RATES = "_last_lr"
"""The attribute that a scheduler's `get_last_lr` returns."""
SEEN_BY_SCHEDULER = "_wrapped_by_lr_sched"
"""A scheduler warns unless its optimizer's `step` has this attribute."""


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """All that run around its step, global ones too."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [
        hook for hooks in (*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks) for hook in hooks.values()
    ]


def save_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those that run before it makes a state dict, and after."""
    before, after = optimizer._optimizer_state_dict_pre_hooks, optimizer._optimizer_state_dict_post_hooks
    return [*before.values()], [*after.values()]


def load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Those that run before it loads a state dict, and after."""
    before, after = optimizer._optimizer_load_state_dict_pre_hooks, optimizer._optimizer_load_state_dict_post_hooks
    return [*before.values()], [*after.values()]


def ddp_parameters() -> list[nn.Parameter]:
    """Those whose gradients the DistributedDataParallel that this call runs inside, if any, will reduce."""
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    return [] if ddp is None else ddp._module_parameters


def ddp_ignore(ddp: nn.parallel.DistributedDataParallel, parameters: dict[str, nn.Parameter]) -> list[nn.Parameter]:
    """Has a wrapper that is just taking its module leave `parameters` alone, and returns those that it keeps."""
    # Its reducer spells the module's own parameters with a leading dot.
    ddp.parameters_to_ignore |= {spelled for name in parameters for spelled in (name, f".{name}")}
    for parameter in parameters.values():
        parameter._ddp_ignored = True  # type: ignore[attr-defined]
    ignored = set(map(id, parameters.values()))
    ddp._module_parameters = [parameter for parameter in ddp._module_parameters if id(parameter) not in ignored]
    return ddp._module_parameters


def ddp_outlives_inputs(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether it is under a `Join` in which a rank with no more data goes on with DDP's collectives alone."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def ddp_outputs(output: Any) -> list[Tensor]:
    """The tensors that DDP finds in a forward's result."""
    return list(nn.parallel.distributed._find_tensors(output))
