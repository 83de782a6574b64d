"""`quantize`, and how the parts of a model are found and named."""

import contextlib
import copy
import functools
import reprlib
import types
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opspack.quantized import stamps
from opspack.quantized.layout import choose_formats
from opspack.quantized.module import QuantizedTableBatchedEmbedding
from opspack.runtime import private
from opspack.tbe.base import TableModule
from opspack.tbe.embedding_dict import EmbeddingDict
from opspack.tbe.module import TableBatchedEmbedding

M = TypeVar("M", bound=nn.Module)

_COMPILED = "_orig_mod"


def unwrapped(model: nn.Module) -> nn.Module:
    """What `torch.compile` and DistributedDataParallel hold."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(getattr(model, _COMPILED)) if hasattr(model, _COMPILED) else model


def plain_name(name: str) -> str:
    """A path in a model, which is the same whether or not its parts are compiled."""
    return ".".join(part for part in name.split(".") if part not in (_COMPILED, ""))


def find(model: nn.Module, kind: type[M]) -> dict[str, M]:
    return {plain_name(path): own for path, own in unwrapped(model).named_modules() if isinstance(own, kind)}


def trained_modules(argument: str, model: Any) -> dict[str, TableModule]:
    if not (isinstance(model, nn.Module) and (found := find(model, TableModule))):
        raise TypeError(
            f"{argument} must be a TableBatchedEmbedding or an EmbeddingDict, or a model that holds one, got "
            f"{type(model).__name__}; pass the trained one, with nn.Embeddings converted by EmbeddingDict.from_modules"
        )
    return found


def dense_entries(model: nn.Module) -> dict[str, Tensor]:
    """The live tensors of the state dict, less those of embedding modules, which are not even read."""
    entries: dict[str, Tensor] = {}
    embeddings: tuple[str, ...] = ()
    for path, module in unwrapped(model).named_modules(remove_duplicate=False):
        if isinstance(module, TableModule | QuantizedTableBatchedEmbedding):
            embeddings += (f"{path}." if path else "",)
        elif not path.startswith(embeddings):
            for name, value in private.stored_tensors(module).items():
                entries[plain_name(f"{path}.{name}")] = value.detach()
    return entries


def share_out(modules: Mapping[str, TableModule], formats: str | Mapping[str, str]) -> dict[str, dict[str, str]]:
    """The formats of each module's tables. A key is a table's name, or else `<the module's path>.<that name>`."""
    chosen, used = {}, set[str]()
    for path, module in modules.items():
        names, own = [table.name for table in module._layout.tables], formats
        if isinstance(formats, Mapping):
            keys = {name: f"{path}.{name}" if f"{path}.{name}" in formats else name for name in names}
            own = {name: formats[key] for name, key in keys.items() if key in formats}
            used.update(keys.values())
        chosen[path] = dict(zip(names, (format.name for format in choose_formats(module._layout, own)), strict=True))
    if isinstance(formats, Mapping) and (unknown := [key for key in formats if key not in used]):
        raise ValueError(f"formats has the unknown tables {reprlib.repr(unknown)}; give one for each table")
    return chosen


def _check_replaceable(model: nn.Module, modules: Mapping[str, TableModule]) -> None:
    for path, module in modules.items():
        own_forward = getattr(module.forward, "__func__", None)
        if own_forward not in (TableBatchedEmbedding.forward, EmbeddingDict.forward) or private.has_hooks_around(
            module
        ):
            raise ValueError(
                f"{path or 'model'} has a forward or forward hooks of its own, which its quantized copy would lack; "
                "move them to a module that holds it"
            )
        for name in "lookup", "matrix", "dot":
            if getattr(getattr(module, name), "__func__", None) is not getattr(TableModule, name):
                raise ValueError(
                    f"{path or 'model'} has a {name} of its own, which its quantized copy would lack; "
                    "move it to a module that holds it"
                )
    storages = {module.weight.untyped_storage(): path for path, module in modules.items()}
    for name, value in _members(model):
        if isinstance(value, Tensor) and private.has_storage(value) and value.untyped_storage() in storages:
            raise ValueError(
                f"{name} shares memory with the tables of {storages[value.untyped_storage()]}, "
                "so it would stay in floats; call matrix(name) in forward"
            )


def _members(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """All that modules other than the embedding ones hold, each with the path of the attribute that leads to it."""
    for path, module in model.named_modules():
        # Parameters and buffers come first, so that they are found under their own names.
        members = dict((*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))) | vars(module)
        seen: dict[int, Any] = {}
        for name, member in () if isinstance(module, TableModule) else members.items():
            waiting = [member]
            while waiting:
                if id(value := waiting.pop()) not in seen:
                    seen[id(value)] = value
                    waiting += _held_by(value)
                    yield plain_name(f"{path}.{name}"), value


def _held_by(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if not isinstance(value, types.FunctionType):
        return []
    held: list[Any] = [value.__defaults__, value.__kwdefaults__]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # It may be empty.
            held.append(cell.cell_contents)
    return held


def _check_independent(result: nn.Module, model: nn.Module) -> None:
    """`deepcopy` leaves functions as they are, with all that they refer to."""
    originals = {id(own) for own in (*model.modules(), *model.parameters(), *model.buffers())}
    for name, value in _members(result):
        if id(value) in originals:
            raise ValueError(
                f"{name} is a function that refers to the trained model, and would still do so in the copy; "
                "make it a method, and compile a module with its compile()"
            )


def quantize(
    model: nn.Module, formats: str | Mapping[str, str], *, device: torch.device | str | int | None = None
) -> nn.Module:
    """A copy of `model` to serve, in which each `TableBatchedEmbedding` and `EmbeddingDict` is quantized.

    The float tables are never copied. The result is in evaluation mode and has no gradients. If a `RowTracker` follows
    `model`, the result takes the deltas that it publishes from now on.

    Args:
        model: any module. `torch.compile` and DistributedDataParallel around it are left out.
        formats: `"int8"`, `"int4"`, `"int2"`, `"fp16"`, `"bf16"` or `"fp32"`, or one of these for each table's name.
            Where modules have tables of one name, `"<path of the module>.<name>"` tells them apart.
        device: of the copy. By default each part stays on its own.
    """
    modules = trained_modules("model", model)
    model, chosen, options = unwrapped(model), share_out(modules, formats), {} if device is None else {"device": device}
    _check_replaceable(model, modules)
    optimizers = (value for _, value in _members(model) if isinstance(value, torch.optim.Optimizer))
    replacements: dict[int, Any] = dict.fromkeys(map(id, optimizers))  # They hold the float tables.
    for path, module in modules.items():
        stamp = stamps.of(module)  # First, since a stamp may be older than the rows, but never newer.
        served = replacements[id(module)] = QuantizedTableBatchedEmbedding.from_float(module, chosen[path], **options)
        stamps.write(served.weight, stamp)
    result = copy.deepcopy(model, replacements).eval().requires_grad_(False)
    _check_independent(result, model)
    return result if device is None else result.to(device)
