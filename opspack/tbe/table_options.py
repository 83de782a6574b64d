"""Keeps torch's optimizers and averages from ignoring a table's options, since they see one flat weight."""

import functools
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.optim.swa_utils import AveragedModel

from opspack.runtime import private
from opspack.tbe.gradient import RowGradient
from opspack.tbe.layout import SPEC_ATTRIBUTE, DynamicTable, Layout


def watch(layout: Layout) -> None:
    """Until a table has such an option, nobody's optimizer pays for the hook."""
    if any(table.lr_scale != 1 or not table.trainable for table in layout.tables) or layout.dynamic:
        _register_hook()
    if layout.dynamic:
        _watch_averages()


@functools.cache
def _register_hook() -> None:
    register_optimizer_step_pre_hook(keep_table_options)


@functools.cache
def _watch_averages() -> None:
    register_module_module_registration_hook(_refuse_average)


def _refuse_average(owner: torch.nn.Module, attribute: str, model: torch.nn.Module | None) -> None:
    if not isinstance(owner, AveragedModel) or attribute != "module" or model is None:
        return
    for weight in model.parameters():
        spec = getattr(weight, SPEC_ATTRIBUTE, None)
        for table in Layout.of(spec).dynamic.values() if spec else ():
            if table.trainable and weight.requires_grad:
                raise NotImplementedError(
                    f"AveragedModel would mix the ids of the dynamic table {table.name!r}, whose rows change hands; "
                    "average only the other modules"
                )


def keep_table_options(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for group in optimizer.param_groups:
        # The groups of `opspack.optim` have a version, also where another optimizer wraps them.
        for weight in () if "format_version" in group else group["params"]:
            if (spec := getattr(weight, SPEC_ATTRIBUTE, None)) is None or not weight.requires_grad:
                continue
            if problem := _problem(spec, bool(group.get("weight_decay") or group.get("lambd"))):
                raise NotImplementedError(f"{type(optimizer).__name__} {problem}")
            if not torch.compiler.is_compiling() and weight.grad is not None:
                _drop_frozen(Layout.of(spec), weight.grad)


@private.called_while_tracing
def _problem(spec: str, decays: bool) -> str:
    for table in Layout.of(spec).tables:
        if isinstance(table, DynamicTable):
            return f"cannot train a module with the dynamic table {table.name!r}; use opspack.optim"
        if table.trainable and table.lr_scale != 1:
            return f"would ignore lr_scale={table.lr_scale} of table {table.name!r}; use opspack.optim"
        if decays and not table.trainable:
            return f"would decay the frozen table {table.name!r}; use opspack.optim, or weight_decay=0 for the tables"
    return ""


def _drop_frozen(layout: Layout, grad: torch.Tensor) -> None:
    """No lookup gives frozen tables a gradient, but a regulariser of the whole weight does."""
    dense = grad._contents.dense if isinstance(grad, RowGradient) else grad
    if layout.trained_numel < layout.numel and type(dense) is torch.Tensor and not dense.is_sparse:
        dense.detach()[layout.trained_numel :] = 0
