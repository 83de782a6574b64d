"""`QuantizedTableBatchedEmbedding`, and its variant that takes features by name."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from opspack.quantized import checkpoint, codec, dynamic, lookup, stamps, update
from opspack.quantized.layout import DTYPES, PackedLayout, make_spec, name_output_dtype, plain_spec
from opspack.quantized.packed import check_label
from opspack.runtime.pages import prefer_huge
from opspack.runtime.state_dicts import LoadsWhole, apart, memory_problem, separate
from opspack.tbe import checkpoint as plain_checkpoint
from opspack.tbe import dot, symbolic, views
from opspack.tbe import features as by_name
from opspack.tbe import layout as plain_layout
from opspack.tbe.base import TableModule
from opspack.tbe.embedding_dict import EmbeddingDict
from opspack.tbe.layout import FLOATS, Layout, Table


class QuantizedTableBatchedEmbedding(LoadsWhole):
    """Looks up and pools rows of many quantized tables in one kernel, for inference. The tables start as zeros.

    Args:
        tables: the tables, which may differ in rows and width.
        formats: `"int8"`, `"int4"`, `"int2"`, `"fp16"`, `"bf16"` or `"fp32"`, or one of these for each table's name.
        feature_table_map: for each feature, the number of its table. By default each table has one feature.
        pooling: `"sum"`, `"mean"` or `"none"`.
        bounds: whether a bad id is an error (`"raise"`), a warning (`"warn"`) or neither (`"ignore"`). It always adds
            nothing. An id of -1 is padding.
        output_dtype: fp32, fp16 or bf16. Sums are in fp32.
        device: of the tables.
        row_alignment: rows are padded to a multiple of this many bytes, a power of two from 4 to 128. 16 gives the
            layout that FBGEMM uses on CUDA.
    """

    weight: Tensor
    _spelled: str | None = None  # The features, if they have names.
    _has_ids = False  # Whether any table is dynamic.

    def __init__(
        self,
        tables: Iterable[Table],
        formats: str | Mapping[str, str],
        feature_table_map: Iterable[int] | None = None,
        pooling: str = "sum",
        bounds: str = "raise",
        output_dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        *,
        row_alignment: int = 4,
    ) -> None:
        super().__init__()
        tables = [*map(dynamic.as_served, plain_layout.listed(tables))]
        plain = plain_layout.make_spec(tables, feature_table_map, pooling=pooling, kernel="auto", bounds=bounds)
        self._spec = make_spec(Layout.of(plain), formats, row_alignment)
        name_output_dtype(output_dtype)
        self.output_dtype, self._has_ids = output_dtype, bool(self._layout.plain.dynamic)
        self._numbers = {table.name: number for number, table in enumerate(self._layout.plain.tables)}
        self.register_buffer("weight", _allocate(self._layout.size, device).zero_())
        dynamic.clear_(self.weight, self._layout)

    @classmethod
    def from_float(
        cls, module: TableModule, formats: str | Mapping[str, str], **options: Any
    ) -> "QuantizedTableBatchedEmbedding":
        """Quantizes a trained module, a few rows at a time, so that only the result takes memory.

        `options` are the constructor's, and default to the module's own. Pass `device` to serve on another. The
        result of an `EmbeddingDict` takes and returns what that does.
        """
        module = getattr(module, "_orig_mod", module)  # It may be compiled.
        if not isinstance(module, TableModule):
            raise TypeError(
                f"module must be a TableBatchedEmbedding or an EmbeddingDict, got {type(module).__name__}; "
                "convert nn.EmbeddingBags with TableBatchedEmbedding.from_embedding_bags or EmbeddingDict.from_modules"
            )
        plain = module._layout
        defaults: dict[str, Any] = {
            "bounds": plain.bounds,
            "output_dtype": module.output_dtype or module.weight.dtype,
            "device": module.weight.device,
        }
        kind: Callable[..., QuantizedTableBatchedEmbedding] = cls
        if isinstance(module, EmbeddingDict):
            kind, defaults["features"] = QuantizedEmbeddingDict, module.features
        else:
            defaults |= {"feature_table_map": plain.feature_tables, "pooling": plain.pooling}
        result = kind(plain.tables, formats, **{**defaults, **options})
        layout, sources = result._layout, plain.split(module._settled_weight())  # A cache is emptied only once.
        for number, (source, format, size) in enumerate(zip(sources, layout.formats, layout.row_bytes, strict=True)):
            target = layout.view(result.weight, number)
            for chunk in () if source.is_meta else codec.chunks(*source.shape):
                target[chunk, :size] = codec.pack(source[chunk], format)
        dynamic.copy_ids_(result.weight, layout, module)
        return result

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Any], prefix: str = "", **options: Any
    ) -> "QuantizedTableBatchedEmbedding":
        """The module that saved the entries which start with `prefix`, such as `"embedding."`.

        `options` are the constructor's, and default to the saved module's. `device` defaults to the entries'.
        """
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if checkpoint.USAGE not in saved:
            found = [key.removesuffix(checkpoint.USAGE) for key in state_dict if key.endswith(f".{checkpoint.USAGE}")]
            cure = f"pass prefix={found[0]!r}" if found else "build the module, and call load_state_dict"
            raise ValueError(f"state_dict has no {prefix + checkpoint.USAGE!r} to say how it is used; {cure}")
        usage = checkpoint.Usage.decode(prefix + checkpoint.USAGE, saved[checkpoint.USAGE])
        layout = PackedLayout.of(usage.spec)
        plain, formats = layout.plain, layout.formats
        defaults: dict[str, Any] = {
            "formats": {table.name: format.name for table, format in zip(plain.tables, formats, strict=True)},
            "bounds": plain.bounds,
            "output_dtype": DTYPES[usage.output_dtype],
            "device": getattr(saved.get(plain_checkpoint.key(plain.tables[0].name)), "device", None),
            "row_alignment": layout.row_alignment,
        }
        kind: Callable[..., QuantizedTableBatchedEmbedding] = cls
        if usage.features is not None:
            kind, defaults["features"] = QuantizedEmbeddingDict, usage.named_features()
        else:
            defaults |= {"feature_table_map": plain.feature_tables, "pooling": plain.pooling}
        result = kind(plain.tables, **{**defaults, **options})
        result.load_state_dict(saved)
        return result

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """Looks up a batch, with the arguments and the result of `TableBatchedEmbedding.forward`."""
        if symbolic.is_tracing():
            return symbolic.call(self, "_look_up_batch", indices, offsets, per_sample_weights)
        return self._look_up_batch(indices, offsets, per_sample_weights)

    def lookup(self, name: str, ids: Tensor) -> Tensor:
        """The values of the rows `ids` of a table, as `[*ids.shape, dim]`."""
        return symbolic.call(self, "_look_up_rows", name, ids)

    def matrix(self, name: str) -> Tensor:
        """The values of a whole table, as a new `[rows, dim]` tensor."""
        return symbolic.call(self, "_look_up_rows", name)

    def dot(self, name: str, queries: Tensor, ids: Tensor) -> Tensor:
        """`[N, K]` products of `[N, dim]` queries with the rows `[N, K]` of a table, which it first decodes."""
        return symbolic.call(self, "_dot", name, queries, ids)

    def _dot(self, name: str, queries: Tensor, ids: Tensor) -> Tensor:
        dot.check(self._plain_spec, name, self.weight.device, queries, ids)
        rows = self._look_up_rows(name, ids)
        return (rows.float() * queries[:, None]).sum(2).to(torch.promote_types(queries.dtype, rows.dtype))

    def _look_up_rows(self, name: str, *ids: Tensor) -> Tensor:
        return by_name.look_up_rows(self._look_up_batch, self._plain_spec, name, self.weight.device, *ids)

    def _look_up_batch(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None, call: str = "", _: bool = False
    ) -> Tensor:
        """As `features.Run`."""
        if per_sample_weights is not None and per_sample_weights.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                "QuantizedTableBatchedEmbedding has no gradient, but per_sample_weights has requires_grad=True; "
                "call it under torch.no_grad(), or pass per_sample_weights.detach()"
            )
        weight: Any = self._buffers["weight"]  # `self.weight` takes a tenth of a small call.
        dtype = name_output_dtype(self.output_dtype)
        return lookup.op(weight, indices, offsets, per_sample_weights, self._spec + call, dtype)

    def update_rows(self, name: str, rows: Tensor, values: Tensor, ids: Tensor | None = None) -> None:
        """Quantizes `[N, dim]` float `values` and writes them to `[N]` `rows` of a table, in place.

        Of duplicates the last wins. A bad row is an error: on the CPU nothing is written, and on CUDA it is skipped,
        and raised by a later call or by `opspack.check()`. Both tensors are moved to the tables' device.

        A dynamic table also takes the `ids` that now own the rows, or -1 for none. Its update waits for the GPU, and
        has no duplicates.
        """
        symbolic.call_in_place(self, "_write", name, rows, values, False, ids)

    def update_packed_rows(self, name: str, rows: Tensor, packed: Tensor, ids: Tensor | None = None) -> None:
        """`update_rows` for uint8 `[N, bytes]` rows that are in the table's format already."""
        symbolic.call_in_place(self, "_write", name, rows, packed, True, ids)

    def load_packed(self, name: str, packed: Tensor) -> None:
        """Fills a table with uint8 `[rows, bytes]` as FBGEMM's inference module packs them."""
        layout, number = self._layout, self._number(name)
        if problem := checkpoint.rows_problem(layout, number, "packed", packed) or memory_problem(
            "packed", packed, self.weight
        ):
            raise ValueError(problem)
        check_label(packed, self._spec, number, name)
        self._fill({name: packed})

    def dequantize(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new `[rows, dim]` tensor of the values that a table stands for."""
        layout, number = self._layout, self._number(name)
        return codec.unpack(self.table(name), layout.formats[number], layout.plain.tables[number].dim, dtype)

    def entries(self, name: str) -> tuple[Tensor, Tensor]:
        """The ids that a table holds, ascending, and the fp32 values of their rows. It waits for the GPU."""
        layout, number = self._layout, self._number(name)
        ids, rows = dynamic.residents(self.weight, layout, number)
        return ids, codec.unpack(
            self.table(name)[rows], layout.formats[number], layout.plain.tables[number].dim, torch.float32
        )

    def table(self, name: str) -> Tensor:
        """A live uint8 `[rows, bytes]` view of one table. Rows are padded to a multiple of `row_alignment`."""
        return self._layout.view(self.weight, self._number(name))

    @property
    def tables(self) -> views.Tables:
        """The `Table`s, as a sequence. `tables.<name>.weight` is `table(name)`, as the state dict's keys say."""
        return views.Tables(self._layout.plain.tables, self._entries)

    @property
    def formats(self) -> dict[str, str]:
        """The format of each table, by name."""
        return {name: format.name for name, format in zip(self._numbers, self._layout.formats, strict=True)}

    @property
    def sequence(self) -> int | None:
        """The number of the last `Delta` that the rows include, or `None` if they follow no tracker."""
        stamp = stamps.read(self.weight)
        return stamp.sequence if stamp.origin else None

    @property
    def usage(self) -> Tensor:
        """The state dict's entry of that name."""
        return self._usage.encode()

    @property
    def _usage(self) -> checkpoint.Usage:
        dtype = name_output_dtype(self.output_dtype)
        return checkpoint.Usage(self._spec, self._spelled, dtype, stamps.read(self.weight))

    def extra_repr(self) -> str:
        plain, formats = self._layout.plain, self.formats
        shown = [f"{table.name}: {table.rows} x {table.dim} {formats[table.name]}" for table in plain.tables[:4]]
        more = [f"and {len(plain.tables) - 4} more"] if len(plain.tables) > 4 else []
        return f"[{', '.join(shown + more)}], {self._describe_features()}"

    def _describe_features(self) -> str:
        return f"features={len(self._layout.plain.feature_tables)}, pooling={self._layout.plain.pooling!r}"

    @property
    def _plain_spec(self) -> str:
        return plain_spec(self._spec)

    @property
    def _fx_root(self) -> "QuantizedTableBatchedEmbedding":
        return self

    def _entries(self, name: str) -> dict[str, Tensor]:
        layout, number = self._layout, self._number(name)
        own = {"weight": self.table(name), "format": checkpoint.record(layout, number)}
        return own | dynamic.entries(self.weight, layout, number)

    @property
    def _layout(self) -> PackedLayout:
        return PackedLayout.of(self._spec)

    def _number(self, name: str) -> int:
        """Dynamo traces the dict, and never the layout, which raises the error."""
        return self._numbers[name] if name in self._numbers else self._layout.plain.number(name)

    def _write(self, name: str, rows: Tensor, values: Tensor, packed: bool, ids: Tensor | None = None) -> None:
        weight = self.weight
        for argument, tensor in ("rows", rows), ("packed" if packed else "values", values):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{argument} must be a tensor, got {type(tensor).__name__}; wrap it in torch.tensor()")
        if packed:
            check_label(values, self._spec, self._number(name), name)
        rows, values = rows.to(weight.device), values.detach().to(weight.device)
        if ids is None and not self._has_ids:
            return update.write_rows(weight, rows, values, self._spec, self._number(name), packed)
        dynamic.update_(weight, self._layout, self._number(name), rows, values, ids, packed)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedTableBatchedEmbedding":
        """`.half()` and its like set the dtype of the output, so that it suits the layers that follow."""
        probe = fn(self.weight.new_empty(0, dtype=self.output_dtype))
        if probe.dtype in FLOATS:
            self.output_dtype = probe.dtype
        was_meta = self.weight.is_meta
        super()._apply(fn, recurse)
        if was_meta:
            dynamic.clear_(prefer_huge(self.weight), self._layout)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        usage = self.usage  # First, since a stamp may be older than the rows, but never newer.
        for name in self._numbers:
            for part, entry in self._entries(name).items():
                destination[prefix + plain_checkpoint.key(name, part)] = entry if keep_vars else separate(entry)
        destination[prefix + checkpoint.USAGE] = usage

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
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        # Distributed checkpoint passes a module's own buffers back to it, beside the saved ones.
        saved = {key: value for key, value in state_dict.items() if key.startswith(prefix) and value is not self.weight}
        assign = local_metadata.get("assign_to_params_buffers", False)
        found, stamp = checkpoint.match(self._usage, saved, prefix, self.weight, assign)
        chosen = dynamic.match(found, self.weight, self._layout, saved, prefix, assign)
        missing_keys += found.missing
        unexpected_keys += found.unexpected
        error_msgs += found.errors
        if found.errors or not found.tables or (self._is_loaded_strictly() and (missing_keys or unexpected_keys)):
            return
        if assign:  # The tables share one buffer, so it takes the checkpoint's device, and then copies.
            device, _ = plain_checkpoint.assigned(found, self.weight)
            self.weight = _allocate(self._layout.size, device) if self.weight.is_meta else self.weight.to(device)
        stamps.write(self.weight, stamps.Stamp())
        self._fill(found.tables)
        dynamic.load_(self.weight, self._layout, chosen)
        stamps.write(self.weight, stamp)

    def _fill(self, tables: dict[str, Tensor]) -> None:
        copies = apart([(self.table(name), packed) for name, packed in tables.items()])
        with torch.inference_mode(self.weight.is_inference()):
            for name, (table, packed) in zip(tables, copies, strict=True):
                size = self._layout.row_bytes[self._number(name)]
                for chunk in codec.chunks(len(table), size):
                    table[chunk, :size] = packed[chunk, :size]
                    table[chunk, size:] = 0


class QuantizedEmbeddingDict(QuantizedTableBatchedEmbedding):
    """What `from_float` makes of an `EmbeddingDict`."""

    _spelled: str

    def __init__(
        self,
        tables: Iterable[Table],
        formats: str | Mapping[str, str],
        features: Mapping[str, by_name.Feature | str],
        bounds: str = "raise",
        output_dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        *,
        row_alignment: int = 4,
    ) -> None:
        super().__init__(tables, formats, None, "sum", bounds, output_dtype, device, row_alignment=row_alignment)
        self._features, self._spelled = by_name.checked(self._layout.plain.tables, features)

    def forward(self, batch: Any) -> dict[str, Tensor]:  # type: ignore[override]
        """Looks up features, with the argument and the result of `EmbeddingDict.forward`."""
        return symbolic.call(self, "_look_up_features", batch)

    def _look_up_features(self, batch: Any) -> dict[str, Tensor]:
        return by_name.look_up(self._look_up_batch, self._plain_spec, self._spelled, batch, self.weight.device)

    @property
    def features(self) -> dict[str, by_name.Feature]:
        """The features by name, in a new dict."""
        return dict(self._features)

    def _describe_features(self) -> str:
        return f"features={len(self._features)}"


def _allocate(size: int, device: torch.device | str | int | None) -> Tensor:
    with torch.inference_mode(False):  # So that it can be loaded into later.
        weight = torch.empty(size, dtype=torch.uint8, device=device)
    return prefer_huge(weight)
