"""Works out the `TableBatchedEmbedding` that does what some `nn.EmbeddingBag`s do."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

_UNSUPPORTED = {
    "mode": (("sum", "mean"), "use mode 'sum' or 'mean'"),
    "max_norm": ((None,), "set it to None"),
    "scale_grad_by_freq": ((False,), "set it to False"),
}
_PADDING_CURES = {
    "sum": "set it to None, and pad with the id -1",
    "mean": "set it to None, and leave the padding out of indices and offsets, since a mean here counts every id",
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
        for option, (supported, cure) in (_UNSUPPORTED | padding).items():
            if getattr(bag, option) not in supported:
                raise ValueError(
                    f"bags[{name!r}] has {option}={getattr(bag, option)!r}, which is not supported; {cure}"
                )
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
