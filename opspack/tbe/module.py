"""`TableBatchedEmbedding`."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opspack.runtime.eager import unobserved
from opspack.tbe import checkpoint, direct, ops
from opspack.tbe.conversion import describe_bags
from opspack.tbe.gradient import Token
from opspack.tbe.layout import FLOATS, Layout, Table, make_spec
from opspack.tbe.records import Sorted

SPEC_ATTRIBUTE = "_opspack_spec"
"""Set on the weight, since an optimizer gets only that and must know the tables in it."""

IN_BACKWARD_HOOKS = WeakIdKeyDictionary()
"""For each weight that an optimizer updates during backward, the handle of its hook."""

UPDATE_OBSERVERS = WeakIdKeyDictionary()
"""For each weight, a list of callables. After an update each gets its `Sorted` lookups, or `None` for "any row"."""


def notify_observers(weight: Tensor, touched: Sorted | None) -> None:
    for observer in UPDATE_OBSERVERS.get(weight, ()):
        observer(touched)


class TableBatchedEmbedding(nn.Module):
    """Looks up and pools rows of many embedding tables in one kernel.

    Args:
        tables: the tables, which may differ in rows and width.
        feature_table_map: for each feature, the number of its table. By default each table has one feature.
        pooling: `"sum"`, `"mean"` or `"none"`.
        kernel: the CUDA forward kernel, `"v1"` or `"v2"`. `"auto"` follows `OPSPACK_TBE_V2`, or else the shapes.
        bounds: whether a bad id is an error (`"raise"`), a warning (`"warn"`) or neither (`"ignore"`). It always adds
            nothing and trains nothing. An id of -1 is padding.
        dtype: of the tables: fp32, fp16 or bf16. Sums are in fp32.
        output_dtype: of the output. By default that of the tables.
        device: of the tables.
    """

    _version = checkpoint.FORMAT_VERSION

    def __init__(
        self,
        tables: Iterable[Table],
        feature_table_map: Iterable[int] | None = None,
        pooling: str = "sum",
        kernel: str = "auto",
        bounds: str = "raise",
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
    ) -> None:
        super().__init__()
        self._spec = make_spec(tables, feature_table_map, pooling=pooling, kernel=kernel, bounds=bounds)
        for name, value in ("dtype", dtype), ("output_dtype", output_dtype or dtype):
            if value not in FLOATS:
                raise TypeError(f"{name} must be torch.float32, torch.float16 or torch.bfloat16, got {value!r}")
        self.output_dtype = output_dtype
        self.weight = nn.Parameter(torch.empty(self._layout.numel, dtype=dtype, device=device))
        self._adopt_weight()
        self.reset_parameters()

    @classmethod
    def from_embedding_bags(
        cls, bags: Mapping[str, nn.EmbeddingBag] | Iterable[nn.EmbeddingBag], **options: Any
    ) -> "TableBatchedEmbedding":
        """A module with a feature for each of `bags`, in order, and copies of their weights.

        A mapping or `nn.ModuleDict` names the tables; otherwise they are named "0", "1" and so on. Bags that share a
        weight share a table. `options` are the constructor's; `pooling`, `dtype` and `device` default to the bags'.
        """
        weights, defaults = describe_bags(bags)
        options = {**defaults, **options}
        device = options.pop("device")
        tables = [Table(name, *weight.shape) for name, weight in weights.items()]
        module = cls(tables, device="meta", **options).to_empty(device=device)
        module.load_state_dict({checkpoint.key(name): weight for name, weight in weights.items()})
        return module.requires_grad_(next(iter(weights.values())).requires_grad)

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Looks up a batch.

        Args:
            indices: `[N]` row numbers, each within its own table, bag after bag.
            offsets: `[features * batch + 1]`; bag `b` of feature `f` starts at `offsets[f * batch + b]`.
            per_sample_weights: `[N]` factors for the rows, or `None`.

        Returns:
            `[batch, sum of the features' dims]`, or `[N, dim]` with `pooling="none"`.
        """
        weight = self.weight
        trains = torch.is_grad_enabled() and weight.requires_grad and not _is_exporting()
        if trains and not torch.compiler.is_compiling() and weight in IN_BACKWARD_HOOKS:
            _refuse_ddp(weight)
        token = self._token if trains else None
        dtype = self.output_dtype or weight.dtype
        lookup = direct.lookup if unobserved(weight, indices, offsets, per_sample_weights) else ops.lookup
        return lookup(weight, indices, offsets, per_sample_weights, token, self._spec, dtype)

    def table(self, name: str) -> Tensor:
        """A live `[rows, dim]` view of one table. It is detached, so it may be written to."""
        return self._layout.view(self.weight.detach(), self._layout.number(name))

    @property
    def tables(self) -> checkpoint.Tables:
        """The `Table`s, as a sequence. `tables.<name>.weight` is `table(name)`, as the state dict's keys say."""
        return checkpoint.Tables(self._layout.tables, self.table)

    def reset_parameters(self) -> None:
        """Draws each table uniformly from within 1 / sqrt(rows) of zero, as DLRM does."""
        self._layout.clear_gaps(self.weight.detach())
        for table in self._layout.split(self.weight.detach()):
            table.uniform_(-(len(table) ** -0.5), len(table) ** -0.5)
        notify_observers(self.weight, None)

    def extra_repr(self) -> str:
        layout = self._layout
        shown = [f"{table.name}: {table.rows} x {table.dim}" for table in layout.tables[:4]]
        more = [f"and {len(layout.tables) - 4} more"] if len(layout.tables) > 4 else []
        return f"[{', '.join(shown + more)}], features={len(layout.feature_tables)}, pooling={layout.pooling!r}"

    @property
    def _layout(self) -> Layout:
        return Layout.of(self._spec)

    def _adopt_weight(self) -> None:
        """Sets up what a copy or a conversion of the weight loses."""
        weight = self.weight
        setattr(weight, SPEC_ATTRIBUTE, self._spec)
        # GradScaler refuses fp16 gradients. A RowGradient only carries the label, so this costs no memory.
        weight.grad_dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
        self._token = Token(torch.empty(0, device=weight.device))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableBatchedEmbedding":
        grad, self.weight.grad = self.weight.grad, None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._adopt_weight()
            if grad is not None:
                self.weight.grad = grad.to(self.weight.device, self.weight.grad_dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_token"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._adopt_weight()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        tables = self._layout.split(self.weight if keep_vars else self.weight.detach())
        for table, view in zip(self._layout.tables, tables, strict=True):
            destination[prefix + checkpoint.key(table.name)] = view

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        layout = self._layout
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        # Distributed checkpoint passes a module's own parameters back to it, beside the saved ones.
        saved = {key: value for key, value in state_dict.items() if key.startswith(prefix) and value is not self.weight}
        found = checkpoint.match(layout, saved, prefix, local_metadata.get("version"))
        missing_keys += found.missing
        unexpected_keys += found.unexpected
        error_msgs += found.errors
        if found.errors or not found.tables:
            return
        if local_metadata.get("assign_to_params_buffers"):
            # The tables share one buffer, so `assign=True` takes the checkpoint's device and dtype, and then copies.
            like = next(iter(found.tables.values()))
            if self.weight.is_meta and found.missing:
                error_msgs.append(f"assign=True on the meta device needs every table, but {found.missing} are missing")
                return
            flat = like.new_empty(layout.numel) if self.weight.is_meta else self.weight.detach().to(like)
            self.weight = nn.Parameter(flat, self.weight.requires_grad)
            self._adopt_weight()
        layout.clear_gaps(self.weight.detach())
        for name, values in found.tables.items():
            self.table(name).copy_(values.detach())
        notify_observers(self.weight, None)


def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


# Dynamo of torch 2.11 traces `is_exporting` as true in any compile, so it must call it instead. This is what
# `torch.compiler.assume_constant_result` does, without the seconds that importing Dynamo takes.
_is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _refuse_ddp(weight: Tensor) -> None:
    ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module()
    if ddp is not None and any(weight is parameter for parameter in ddp._module_parameters):
        raise RuntimeError(
            "in_backward=True updates the tables before DistributedDataParallel can average their gradients, so the "
            "ranks would drift apart; use in_backward=False, or keep the TableBatchedEmbedding out of DDP"
        )
