"""`IntNBitTableBatchedEmbeddingBagsCodegen`, over `QuantizedTableBatchedEmbedding`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from opspack.compat import options
from opspack.compat.base import CachingModule, effect
from opspack.compat.empty import EmptyTables
from opspack.compat.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    EmbeddingLocation,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
)
from opspack.compat.errors import raises_either
from opspack.compat.unsupported import refuse, refuse_options
from opspack.compat.vectors import flat
from opspack.quantized import QuantizedTableBatchedEmbedding

SCALE_BIAS_BYTES = 4

Spec = tuple[str, int, int, SparseType, EmbeddingLocation]
Split = tuple[Tensor, Tensor | None]


def round_up(a: int, b: int) -> int:
    return a + -a % b


def unpadded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, scale_bias_size_in_bytes: int = SCALE_BIAS_BYTES
) -> int:
    return -(-dim * weight_ty.bit_rate() // 8) + (0 if weight_ty.is_float() else scale_bias_size_in_bytes)


def rounded_row_size_in_bytes(
    dim: int, weight_ty: SparseType, row_alignment: int, scale_bias_size_in_bytes: int = SCALE_BIAS_BYTES
) -> int:
    return round_up(unpadded_row_size_in_bytes(dim, weight_ty, scale_bias_size_in_bytes), row_alignment)


@raises_either
class IntNBitTableBatchedEmbeddingBagsCodegen(CachingModule):
    """FBGEMM's inference module. As there, the tables are allocated on demand and are not in the state dict."""

    _native: QuantizedTableBatchedEmbedding
    index_remappings_array: Tensor
    index_remappings_array_offsets: Tensor
    original_rows_per_table: Tensor
    rows_per_table: Tensor

    def __init__(
        self,
        embedding_specs: Sequence[Spec],
        feature_table_map: Sequence[int] | None = None,
        index_remapping: Sequence[Tensor | None] | None = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: options.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        weight_lists: Sequence[Split] | None = None,
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
        output_dtype: SparseType = SparseType.FP16,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        enforce_hbm: bool = False,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        row_alignment: int | None = None,
        fp8_exponent_bits: int | None = None,
        fp8_exponent_bias: int | None = None,
        cache_assoc: int = 32,
        scale_bias_size_in_bytes: int = SCALE_BIAS_BYTES,
        cacheline_alignment: bool = True,
        uvm_host_mapped: bool = False,
        reverse_qparam: bool = False,
        feature_names_per_table: Sequence[Sequence[str]] | None = None,
        indices_dtype: torch.dtype = torch.int32,
    ) -> None:
        """The options of caches and of FP8 serve only tables that are refused."""
        super().__init__()
        refuse_options(
            record_cache_metrics=record_cache_metrics,
            gather_uvm_cache_stats=gather_uvm_cache_stats,
            reverse_qparam=reverse_qparam,
        )
        if scale_bias_size_in_bytes != SCALE_BIAS_BYTES:
            refuse(f"scale_bias_size_in_bytes={scale_bias_size_in_bytes}", "store fp16 scales and biases")
        for name, _, _, weight_ty, location in embedding_specs:
            if weight_ty in (SparseType.FP8, SparseType.NFP8, SparseType.MX4):
                refuse(f"{weight_ty!r} for table {name!r}", "use FP32, FP16, BF16, INT8, INT4 or INT2")
            if location not in (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST):
                refuse(f"{location!r} for the quantized table {name!r}", "use DEVICE or HOST")
        self.current_device = options.resolve(
            device, all(spec[4] == EmbeddingLocation.HOST for spec in embedding_specs)
        )
        self.use_cpu = self.current_device.type == "cpu"
        self.embedding_specs, self.pooling_mode = embedding_specs, pooling_mode
        self.output_dtype, self.indices_dtype = output_dtype.as_int(), indices_dtype
        self.bounds_check_mode_int = int(options.bounds_mode(bounds_check_mode))
        self.row_alignment = row_alignment or (1 if self.use_cpu else 16)
        self.scale_bias_size_in_bytes, self.feature_names_per_table = SCALE_BIAS_BYTES, feature_names_per_table
        self._row_bytes = [rounded_row_size_in_bytes(spec[2], spec[3], self.row_alignment) for spec in embedding_specs]

        self.dims = [spec[2] for spec in embedding_specs]
        shapes = [(spec[1], spec[2]) for spec in embedding_specs]
        tables = options.tables(shapes, [spec[0] for spec in embedding_specs])
        self._names = [table.name for table in tables]
        vars(self)["_native"] = QuantizedTableBatchedEmbedding(  # Not a submodule, or it would be in the state dict.
            tables,
            {name: spec[3].value for name, spec in zip(self._names, embedding_specs, strict=True)},
            feature_table_map,
            pooling=options.pooling(pooling_mode),
            bounds=options.bounds(bounds_check_mode),
            output_dtype=options.float_dtype("output_dtype", output_dtype),
            device="meta",
            row_alignment=4 if self.row_alignment in (1, 2) else self.row_alignment,
        )
        self.feature_table_map = list(self._native._layout.plain.feature_tables)
        self.total_D = sum(self.dims[table] for table in self.feature_table_map)
        bounds = self._native._layout.plain.bounds
        self._empty = EmptyTables([rows for rows, _ in shapes], self.feature_table_map, bounds)
        self._register_buffers()

        self.weight_initialized = False
        if weight_lists:
            self.initialize_weights()
            self.assign_embedding_weights(weight_lists)
        if index_remapping:
            self.set_index_remappings_array(index_remapping)

    def _register_buffers(self) -> None:
        specs, features, starts = self.embedding_specs, self.feature_table_map, self._native._layout.starts
        described = options.describe([spec[1:3] for spec in specs], features)
        saved = {
            "D_offsets": described["D_offsets"],
            "rows_per_table": described["rows_per_table"],
            "bounds_check_warning": torch.zeros(1, dtype=torch.int64),
            "weights_tys": torch.tensor([specs[table][3].as_int() for table in features], dtype=torch.uint8),
            "index_remappings_array_offsets": torch.zeros(0, dtype=torch.int64),
            "index_remappings_array": torch.zeros(0, dtype=self.indices_dtype),
            "index_remapping_hash_table_offsets": torch.zeros(0, dtype=torch.int64),
            "index_remapping_hash_table": torch.zeros(0, dtype=self.indices_dtype),
            "original_rows_per_table": torch.zeros(0, dtype=torch.int64),
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64),
            "lxu_cache_weights": torch.zeros(0, 0, dtype=torch.uint8),
        }
        derived = {
            "weights_offsets": torch.tensor([starts[table] for table in features]),
            "weights_placements": torch.tensor([int(specs[table][4]) for table in features], dtype=torch.int32),
            "weights_uvm": torch.zeros(0, dtype=torch.uint8),
            "_feature_tables": torch.tensor(features),
        }
        for name, tensor in (saved | derived).items():
            self.register_buffer(name, tensor.to(self.current_device), persistent=name in saved)
        self.weights_physical_offsets = list(starts)
        self.weights_physical_placements = [int(spec[4]) for spec in specs]

    @property
    def weights_dev(self) -> Tensor:
        return self._native.weight[:0] if self.use_cpu else self._flat()

    @property
    def weights_host(self) -> Tensor:
        return self._flat() if self.use_cpu else self._native.weight[:0]

    def _flat(self) -> Tensor:
        if odd := [size for size in self._row_bytes if size % 4]:  # The kernels pad them, so offsets would be wrong.
            refuse(f"weights_host or weights_dev with rows of {odd[0]} bytes", "pass row_alignment=4")
        return self._native.weight

    def initialize_weights(self) -> None:
        if not self.weight_initialized:
            self._native.to_empty(device=self.current_device).weight.zero_()
            self.weight_initialized = True

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "IntNBitTableBatchedEmbeddingBagsCodegen":
        device, shares = effect(fn, self.current_device)
        was_meta = self.current_device.type == "meta"
        self.current_device, self.use_cpu = device, device.type == "cpu"
        super()._apply(fn, recurse)
        if was_meta and device.type != "meta":
            self._register_buffers()
            self.weight_initialized = False
            self.initialize_weights()
        elif self.weight_initialized:
            self._native.to(device)
        if shares and self.weight_initialized:
            self._native.share_memory()
        return self

    def move_to_device_with_cache(self, device: torch.device, cache_load_factor: float) -> None:
        """The rows keep the alignment that they were built with."""
        device = torch.device(device)
        location = EmbeddingLocation.from_device_and_clf(device, cache_load_factor)
        if location not in (EmbeddingLocation.DEVICE, EmbeddingLocation.HOST):
            refuse(f"cache_load_factor={cache_load_factor} for quantized tables", "pass 1.0")
        if self.current_device.type == "meta":
            self.to_empty(device=device)
        self.to(device).initialize_weights()
        self.embedding_specs = [(*spec[:4], location) for spec in self.embedding_specs]
        self.weights_physical_placements = [int(location)] * len(self.embedding_specs)
        self.get_buffer("weights_placements").fill_(int(location))

    def recompute_module_buffers(self) -> None:
        """Does nothing, since the buffers follow every move."""

    def _check_initialized(self) -> None:
        if not self.weight_initialized:
            raise RuntimeError("the tables have no storage yet; call initialize_weights(), or pass weight_lists")

    def forward(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        return self._forward_impl(indices, offsets, per_sample_weights)

    def _forward_impl(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        """TorchRec's subclass calls this."""
        self._check_initialized()
        device = self.current_device
        indices, offsets = flat(indices).to(device), flat(offsets).to(device)
        weights = None if per_sample_weights is None else flat(per_sample_weights).detach().to(device)
        if self.index_remappings_array.numel():
            features = options.features_of(indices, offsets, len(self.feature_table_map))
            indices = self._remap(indices, self.get_buffer("_feature_tables")[features], self.rows_per_table[features])
        return self._native.forward(self._empty.skip(indices, offsets), offsets, weights)

    def _remap(self, ids: Tensor, tables: Tensor, stored_rows: Tensor) -> Tensor:
        """The stored row of each id, or -1 if it was pruned. An id that its table's map lacks stays a bad id."""
        ids, first = ids.long(), self.index_remappings_array_offsets[tables]
        size = self.index_remappings_array_offsets[tables + 1] - first
        found = (ids >= 0) & (ids < size)
        unmapped = torch.where((size == 0) | (ids < 0), ids, torch.maximum(ids, stored_rows))
        return torch.where(found, self.index_remappings_array[(first + ids) * found], unmapped)

    def set_index_remappings_array(self, index_remapping: Sequence[Tensor | None]) -> None:
        specs, device = self.embedding_specs, self.current_device
        if len(index_remapping) not in (0, len(specs)):
            raise ValueError(
                f"index_remapping has {len(index_remapping)} entries; give each of {len(specs)} tables one"
            )
        maps = [torch.zeros(0) if own is None else flat(own) for own in index_remapping]
        rows = [(len(maps[table]) if maps else 0) or specs[table][1] for table in self.feature_table_map]
        empty = torch.zeros(0, dtype=self.indices_dtype, device=device)
        self.index_remappings_array = torch.cat([empty, *(own.to(empty) for own in maps)])
        self.index_remappings_array_offsets = torch.tensor([*accumulate([0, *map(len, maps)])], device=device)
        self.original_rows_per_table = torch.tensor(rows, device=device)

    def set_index_remappings(
        self,
        index_remapping: Sequence[Tensor | None],
        pruning_hash_load_factor: float = 0.5,
        use_array_for_index_remapping: bool = True,
    ) -> None:
        """The maps are always kept as arrays, which give the same results as FBGEMM's hash table."""
        self.set_index_remappings_array(index_remapping)

    def split_embedding_weights_with_scale_bias(
        self, split_scale_bias_mode: int = 1
    ) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Live views. Mode 0: whole padded rows. 1: codes, and the bytes of scale and bias. 2: codes, scale, bias."""
        self._check_initialized()
        if split_scale_bias_mode not in (0, 1, 2):
            raise ValueError(f"split_scale_bias_mode is {split_scale_bias_mode!r}; use 0, 1 or 2")
        splits: list[tuple[Tensor, Tensor | None, Tensor | None]] = []
        for name, size, (_, rows, dim, ty, _) in zip(self._names, self._row_bytes, self.embedding_specs, strict=True):
            whole = self._native.table(name)[
                :rows, : unpadded_row_size_in_bytes(dim, ty) if split_scale_bias_mode else size
            ]
            header, codes = whole[:, :SCALE_BIAS_BYTES], whole[:, SCALE_BIAS_BYTES:]
            if split_scale_bias_mode == 0 or ty.is_float():
                splits.append((whole, None, None))
            elif split_scale_bias_mode == 1:
                splits.append((codes, header, None))
            else:
                splits.append((codes, header[:, :2].view(torch.float16), header[:, 2:].view(torch.float16)))
        return splits

    def split_embedding_weights(self, split_scale_shifts: bool = True) -> list[Split]:
        return [split[:2] for split in self.split_embedding_weights_with_scale_bias(int(split_scale_shifts))]

    def assign_embedding_weights(self, q_weight_list: Sequence[Split]) -> None:
        targets = self.split_embedding_weights()
        if len(q_weight_list) != len(targets):
            raise ValueError(f"q_weight_list has {len(q_weight_list)} entries; give each of {len(targets)} tables one")
        for number, (target, given) in enumerate(zip(targets, q_weight_list, strict=True)):
            wanted, got = ([None if part is None else list(part.shape) for part in pair] for pair in (target, given))
            if wanted != got:
                raise ValueError(f"q_weight_list[{number}] has shapes {got}; give codes and scale bytes of {wanted}")
        for target, given in zip(targets, q_weight_list, strict=True):
            for view, values in zip(target, given, strict=True):
                if view is not None and values is not None:
                    view.copy_(values)

    def fill_random_weights(self) -> None:
        """Draws the codes, or a float table's bytes. Scales and biases stay as they are."""
        self.initialize_weights()
        for codes, _ in self.split_embedding_weights():
            codes.random_(0, 255)

    def embedding_inplace_update(
        self,
        update_table_indices: Sequence[int],
        update_row_indices: Sequence[Sequence[int]],
        update_weights: Sequence[Tensor],
    ) -> None:
        """For each table, its stored rows and their `[rows, bytes]` new contents."""
        updates = list(zip(update_table_indices, update_row_indices, update_weights, strict=True))
        for table, rows, packed in updates:
            self._check_update(table, rows)
            _, _, dim, ty, _ = self.embedding_specs[table]
            widths = unpadded_row_size_in_bytes(dim, ty), self._row_bytes[table]
            if len(rows) and tuple(packed.shape) not in [(len(rows), width) for width in widths]:
                raise ValueError(
                    f"update_weights has shape {list(packed.shape)} for table {table}; give [{len(rows)}, {widths[1]}]"
                )
        for table, rows, packed in updates:
            if len(rows):
                self._native.update_packed_rows(self._names[table], torch.as_tensor(rows), packed)

    def embedding_inplace_update_internal(
        self, update_table_indices: Sequence[int], update_row_indices: Sequence[int], update_weights: Tensor
    ) -> None:
        """Update n is the next whole padded row of the flat `update_weights`. Its row is an id before any remapping."""
        by_table: dict[int, list[tuple[int, int]]] = defaultdict(list)
        end = 0
        for table, row in zip(map(int, update_table_indices), update_row_indices, strict=True):
            self._check_update(table, [])
            by_table[table].append((int(row), end))
            end += self._row_bytes[table]
        if update_weights.numel() < end:
            raise ValueError(f"update_weights has {update_weights.numel()} bytes; these rows need {end}")
        all_rows, contents = [], []
        for table, updates in by_table.items():
            rows, starts = torch.tensor(updates, device=self.current_device).t()
            if self.index_remappings_array.numel():
                ids, stored = rows, rows.new_tensor(self.embedding_specs[table][1])
                rows = self._remap(ids, torch.full_like(ids, table), stored)
                kept = (rows != -1) | (ids < 0)
                rows, starts = rows[kept], starts[kept]
            all_rows.append(rows.tolist())
            contents.append(update_weights.to(starts.device).flatten().unfold(0, self._row_bytes[table], 1)[starts])
        self.embedding_inplace_update(list(by_table), all_rows, contents)

    def _check_update(self, table: int, rows: Sequence[int]) -> None:
        self._check_initialized()
        if not 0 <= table < len(self._names):
            raise IndexError(f"update_table_indices has {table}, which is no table; use 0 to {len(self._names) - 1}")
        count = self.embedding_specs[table][1]
        for row in (min(rows), max(rows)) if len(rows) else ():
            if not 0 <= row < count:
                raise IndexError(
                    f"update_row_indices has {row}, which is no row of table {table}; use 0 to {count - 1}"
                )

    def get_feature_num_per_table(self) -> list[int]:
        return [len(names) for names in self.feature_names_per_table or ()]

    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, as in FBGEMM where no table is cached."""

    reset_cache_states = prefetch

    def extra_repr(self) -> str:
        return ", ".join(f"{name}: {rows} x {dim} {ty}" for name, rows, dim, ty, _ in self.embedding_specs[:4])
