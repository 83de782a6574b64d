"""Works out the module that does what some `nn.Embedding`s and `nn.EmbeddingBag`s do."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from opspack.runtime import private
from opspack.tbe.features import Feature

_UNSUPPORTED = {
    "mode": (("sum", "mean"), "use mode 'sum' or 'mean'"),
    "max_norm": ((None,), "set it to None"),
    "scale_grad_by_freq": ((False,), "set it to False"),
}
_PADDING_CURES = {
    "sum": "set it to None, and pad with the id -1, or use EmbeddingDict.from_modules",
    "mean": "set it to None, and leave the padding out of indices and offsets, since a mean here counts every id; "
    "or use EmbeddingDict.from_modules",
}


def describe_bags(
    bags: Mapping[str, nn.EmbeddingBag] | Iterable[nn.EmbeddingBag], pooling: str | None
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The weight of each table by name, and the constructor's arguments."""
    if isinstance(bags, nn.EmbeddingBag):
        bags = [bags]
    named = dict(bags.items()) if isinstance(bags, Mapping | nn.ModuleDict) else {str(i): b for i, b in enumerate(bags)}
    if not named:
        raise ValueError("bags is empty; give at least one nn.EmbeddingBag")
    weights: dict[str, Tensor] = {}
    numbers: dict[int, int] = {}
    first: dict[str, Any] = {}
    for name, bag in named.items():
        if not isinstance(bag, nn.EmbeddingBag):
            raise TypeError(f"bags[{name!r}] must be an nn.EmbeddingBag, got {type(bag).__name__}")
        padding = {"padding_idx": ((None,), _PADDING_CURES.get(pooling or bag.mode, _PADDING_CURES["sum"]))}
        _refuse_options(f"bags[{name!r}]", bag, _UNSUPPORTED | padding)
        weight = bag.weight
        own = {"mode": bag.mode, "dtype": weight.dtype, "device": weight.device, "requires_grad": weight.requires_grad}
        first = first or own
        for option, value in own.items():
            if value != first[option]:
                raise ValueError(
                    f"bags[{name!r}] has {option}={value!r} but the first bag has {first[option]!r}; "
                    f"build a module for each {option}"
                )
        if id(weight) not in numbers:
            numbers[id(weight)] = len(weights)
            weights[name] = weight
    features = [numbers[id(bag.weight)] for bag in named.values()]
    return weights, {
        "feature_table_map": features,
        "pooling": first["mode"],
        "dtype": first["dtype"],
        "device": first["device"],
    }


def describe_modules(
    modules: Mapping[str, nn.Embedding | nn.EmbeddingBag] | nn.ModuleDict, options: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Feature], dict[str, Any]]:
    """The weight of each table by name, the features, and the constructor's arguments that `options` lacks."""
    if not isinstance(modules, Mapping | nn.ModuleDict):
        raise TypeError(f"modules must be a dict or an nn.ModuleDict, got {type(modules).__name__}; give each a name")
    if not modules:
        raise ValueError("modules is empty; give at least one nn.Embedding or nn.EmbeddingBag")
    weights: dict[str, Tensor] = {}
    tables: dict[int, str] = {}
    features: dict[str, Feature] = {}
    defaults: dict[str, Any] = {}
    module: Any
    for name, module in modules.items():
        weight = _plain_weight(label := f"modules[{name!r}]", module)
        for option in {"dtype", "device"} - options.keys():
            if (value := getattr(weight, option)) != defaults.setdefault(option, value):
                raise ValueError(
                    f"{label} has {option}={value} but the first has {defaults[option]}; "
                    f"pass {option}=... to convert them, or build a module for each {option}"
                )
        weights[table := tables.setdefault(id(weight), name)] = weight
        features[name] = Feature(table, getattr(module, "mode", "none"), module.padding_idx)
    return weights, features, defaults


def _plain_weight(label: str, module: Any) -> Tensor:
    """Refuses a module whose lookup is more than that of its weight."""
    kind = next((kind for kind in (nn.Embedding, nn.EmbeddingBag) if isinstance(module, kind)), None)
    if kind is None:
        raise TypeError(f"{label} must be an nn.Embedding or an nn.EmbeddingBag, got {type(module).__name__}")
    _refuse_options(label, module, _UNSUPPORTED)
    if getattr(module.forward, "__func__", None) is not kind.forward:
        raise TypeError(
            f"{label} is a {type(module).__name__} with a forward of its own, which would be lost; "
            f"pass an nn.{kind.__name__} with its weight, and do the rest outside"
        )
    if not isinstance(module.weight, nn.Parameter) or private.has_hooks(module, module.weight):
        raise ValueError(
            f"{label} has hooks or a parametrization, which would be lost; remove them, and apply them to the results"
        )
    return module.weight


def _refuse_options(label: str, module: nn.Module, options: Mapping[str, tuple[tuple[Any, ...], str]]) -> None:
    for option, (supported, cure) in options.items():
        if (value := getattr(module, option, supported[0])) not in supported:
            raise ValueError(f"{label} has {option}={value!r}, which is not supported; {cure}")
