"""Each private name of torch whose meaning could change in silence still means what opspack takes it to."""

import ctypes
import importlib.util
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

from opspack.runtime import private


class Dispatching(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


def observed():
    return any(observer() for observer in private.OBSERVERS)


@pytest.mark.parametrize(
    "context",
    [Dispatching, torch.overrides.BaseTorchFunctionMode, torch.profiler.profile, forward_ad.dual_level],
    ids=lambda context: context.__name__,
)
def test_contexts_that_observe(context):
    with context():
        assert observed()
    assert not observed()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_transforms_and_tracers_observe():
    seen = []

    def look(x):
        seen.append((observed(), private.in_func_grad(), private.requires_grad_at_any_level(x)))
        return x.sum()

    torch.vmap(look)(torch.ones(2))
    torch.func.grad(lambda x: torch.vmap(look)(x).sum())(torch.ones(2))
    torch.jit.trace(look, torch.ones(2), check_trace=False)
    assert seen == [(True, False, False), (True, True, True), (True, False, False)]


def test_modes_can_be_hidden():
    with Dispatching(), private.hidden_from_modes():
        assert not private.dispatch_modes()


def test_a_handle_is_the_address_of_the_implementations_address():
    tensor, dims = torch.ones(2, 3, 4), ctypes.c_int64()
    handle = ctypes.c_void_p(getattr(tensor, private.IMPLEMENTATION))
    assert ctypes.CDLL(private.LIBRARY).aoti_torch_get_dim(ctypes.byref(handle), ctypes.byref(dims)) == 0
    assert dims.value == 3


def test_a_tensor_takes_its_handle_over():
    tensor = torch.ones(2)
    assert private.tensors_from_handles((torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor),))[0] is tensor
    assert (tensor._use_count(), sys.getrefcount(tensor)) == (1, 2)


def test_versions_are_shared_by_views():
    tensor = torch.ones(2)
    view = tensor.detach()[1:]
    private.increment_version((tensor,))
    view.add_(1)
    assert private.version(tensor) == private.version(view) == 2


def test_each_tensor_on_a_storage_counts():
    tensor = torch.ones(2)
    alone, alias = private.storage_users(tensor), tensor.detach()
    assert private.storage_users(alias) == alone + 1


def test_backward_knows_itself():
    seen, x = [], torch.ones(1, requires_grad=True)
    y = x.sin()
    y.grad_fn.register_prehook(lambda _: seen.append((private.in_backward(), private.current_node())))
    y.backward()
    assert seen == [(True, y.grad_fn)] and not private.in_backward()


def test_dynamo_calls_a_marked_function_once():
    calls = []

    @private.called_while_tracing
    def marked():
        calls.append(torch.compiler.is_dynamo_compiling())
        return 2

    run = torch.compile(lambda x: x * marked(), backend="eager", fullgraph=True)
    assert run(torch.ones(1)) == run(torch.ones(1)) == 2 and calls == [False]


def test_dynamo_leaves_a_callback_alone():
    traced = []

    def inner(x):
        traced.append(torch.compiler.is_dynamo_compiling())
        return x + 1

    @private.outside_dynamo
    def hook(grad):
        return inner(grad)

    x = torch.ones(1, requires_grad=True)
    x.register_hook(hook)
    torch.compile(lambda loss: loss.backward(), backend="eager")(x.sum())
    assert traced == [False]


def test_the_fragile_modules_exist():
    assert all(importlib.util.find_spec(name) for name in private.FRAGILE_MODULES)
    assert torch.amp.GradScaler.step.__module__ in private.FRAGILE_MODULES


def test_an_optimizers_hooks_are_found():
    optimizer = torch.optim.SGD([torch.ones(1)])
    stock = sys.modules[torch.optim.Optimizer.__module__]
    registers = (
        *(optimizer.register_step_pre_hook, optimizer.register_step_post_hook),
        *(stock.register_optimizer_step_pre_hook, stock.register_optimizer_step_post_hook),
    )
    for register in registers:
        with register(print):
            assert print in private.step_hooks(optimizer)
    with optimizer.register_load_state_dict_pre_hook(min), optimizer.register_load_state_dict_post_hook(max):
        assert private.load_hooks(optimizer) == ([min], [max])


def test_a_callback_that_another_adds_ends_the_backward_pass():
    calls, x = [], torch.ones(1, requires_grad=True)

    def hook(_):
        private.after_backward(lambda: private.after_backward(lambda: calls.append("added")))
        private.after_backward(lambda: calls.append(x.grad.item()))

    x.register_hook(hook)
    x.sum().backward()
    assert calls == [1, "added"]


@pytest.mark.gpu
def test_the_raw_stream_is_the_current_one():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert private.raw_stream(0) == stream.cuda_stream and private.has_context(0)
