"""`SplitTableBatchedEmbeddingBagsCodegen`: a `TableBatchedEmbedding` with an optimizer that steps in backward."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opspack.compat import checkpoint, optimizers, options
from opspack.compat.base import CachingModule, effect
from opspack.compat.checkpoint import Family
from opspack.compat.empty import EmptyTables
from opspack.compat.enums import (
    BoundsCheckMode,
    CacheAlgorithm,
    ComputeDevice,
    EmbeddingLocation,
    EmbOptimType,
    PoolingMode,
    RecordCacheMetrics,
    SparseType,
    WeightDecayMode,
)
from opspack.compat.unsupported import refuse, refuse_options
from opspack.optim.base import RowOptimizer
from opspack.optim.group import check_options
from opspack.runtime.pages import prefer_huge
from opspack.sparse.bounds import checked
from opspack.sparse.select import spread, upload
from opspack.tbe import residence, variable_batch
from opspack.tbe.module import TableBatchedEmbedding, ddp_awaits
from opspack.tbe.rules import RULES
from opspack.tbe.variable_batch import BatchSizes

CACHE_WAYS = 32
"""FBGEMM counts its cache in sets of this many rows."""

_FAMILIES = ("weights", "momentum1", "momentum2")
_MANAGED = (EmbeddingLocation.MANAGED, EmbeddingLocation.MANAGED_CACHING)
_TUNABLE = ("lr", "eps", "beta1", "beta2", "weight_decay")


class DoesNotHavePrefix(ValueError):
    """The optimizer has no state of the name that `get_states` was given."""


class SplitTableBatchedEmbeddingBagsCodegen(CachingModule):
    """FBGEMM's training module. Its tables start as zeros, and backward updates them. See docs/fbgemm.md."""

    _FIXED = (*CachingModule._FIXED, "optimizer", "stochastic_rounding", "weights_precision")
    _native: TableBatchedEmbedding
    _optimizer: RowOptimizer

    def __init__(
        self,
        embedding_specs: Sequence[tuple[int, int, EmbeddingLocation, ComputeDevice]],
        feature_table_map: Sequence[int] | None = None,
        cache_algorithm: CacheAlgorithm = CacheAlgorithm.LRU,
        cache_load_factor: float = 0.2,
        cache_sets: int = 0,
        cache_reserved_memory: float = 0.0,
        cache_precision: SparseType | None = None,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        enforce_hbm: bool = False,
        optimizer: EmbOptimType = EmbOptimType.EXACT_SGD,
        record_cache_metrics: RecordCacheMetrics | None = None,
        gather_uvm_cache_stats: bool | None = False,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        *,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        device: options.Device = None,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        use_experimental_tbe: bool = False,
        prefetch_pipeline: bool = False,
        table_names: Sequence[str] | None = None,
        optimizer_state_dtypes: dict[str, SparseType] | None = None,
        uvm_host_mapped: bool = False,
        embedding_table_index_type: torch.dtype = torch.int64,
        embedding_table_offset_type: torch.dtype = torch.int64,
        **others: Any,
    ) -> None:
        super().__init__()
        _check_others(others, optimizer_state_dtypes)
        refuse_options(record_cache_metrics=record_cache_metrics, gather_uvm_cache_stats=gather_uvm_cache_stats)
        self.embedding_specs = embedding_specs
        self._shapes = [(rows, dim) for rows, dim, _, _ in embedding_specs]
        self._locations = [EmbeddingLocation(spec[2]) for spec in embedding_specs]
        compute_devices = {ComputeDevice(spec[3]) for spec in embedding_specs}
        if ComputeDevice.MTIA in compute_devices or EmbeddingLocation.MTIA in self._locations:
            refuse("MTIA", "use ComputeDevice.CPU or CUDA")
        if len(compute_devices) > 1:
            raise ValueError("embedding_specs mixes ComputeDevice.CPU and CUDA; build a module for each")
        self.current_device = options.resolve(device, ComputeDevice.CUDA not in compute_devices)
        self.use_cpu = self.current_device.type == "cpu"
        self.weights_precision, self.output_dtype = weights_precision, output_dtype.as_int()
        self.pooling_mode, self.table_names, self.cache_algorithm = pooling_mode, table_names, cache_algorithm
        self.is_experimental, self.prefetch_pipeline = options.is_experimental(use_experimental_tbe), prefetch_pipeline
        self.bounds_check_mode_int = int(options.bounds_mode(bounds_check_mode))
        self.embedding_table_index_type = embedding_table_index_type
        self.embedding_table_offset_type = embedding_table_offset_type
        self.optimizer, self.weight_decay_mode = optimizer, weight_decay_mode
        self.stochastic_rounding, self.uvm_host_mapped = stochastic_rounding, uvm_host_mapped
        limits = gradient_clipping, max_gradient, max_norm
        self.optimizer_args = optimizers.OptimizerArgs(
            stochastic_rounding, *limits, eps, beta1, beta2, weight_decay, int(weight_decay_mode), eta, momentum
        )
        optimizers.check(optimizer, self.optimizer_args)

        on_host = not enforce_hbm and any(location in _MANAGED for location in self._locations)
        if on_host and EmbeddingLocation.MANAGED_CACHING in self._locations:
            if cache_algorithm != CacheAlgorithm.LRU:
                refuse(f"cache_algorithm={cache_algorithm!r}", "use LRU")
            if cache_precision not in (None, weights_precision):
                refuse(f"cache_precision={cache_precision!r}", "use that of the weights")
        native = TableBatchedEmbedding(
            options.tables(self._shapes, table_names),
            feature_table_map,
            pooling=options.pooling(pooling_mode),
            kernel=options.kernel(self.is_experimental),
            bounds=options.bounds(bounds_check_mode),
            dtype=options.float_dtype("weights_precision", weights_precision),
            output_dtype=options.float_dtype("output_dtype", output_dtype),
            device="meta",  # So that nothing is drawn from the random generator.
            location="host" if on_host else "device",
            cache_rows=self._cache_rows(cache_load_factor, cache_sets, cache_reserved_memory) if on_host else None,
        )
        # TorchRec saves and loads optimizer state through views, with no flush: FBGEMM caches only the weights.
        native._caches_states = False
        # Not a submodule: an optimizer or DDP that found the tables among the parameters would train them too.
        vars(self)["_native"] = native
        self._place(self.current_device, learning_rate)

        layout = native._layout
        self.feature_table_map, self.dims = list(layout.feature_tables), [dim for _, dim in self._shapes]
        self.total_D, self.max_D = sum(layout.feature_dims), max(self.dims)
        self.total_hash_size = sum(rows for rows, _ in self._shapes)
        self._empty = EmptyTables([rows for rows, _ in self._shapes], self.feature_table_map, layout.bounds)
        self.placeholder_autograd_tensor = nn.Parameter(torch.zeros(0, device=self.current_device))
        constants = {
            **options.describe(self._shapes, self.feature_table_map),
            "bounds_check_warning": torch.zeros(1, dtype=torch.int64),
            "table_wise_cache_miss": torch.zeros(0, dtype=torch.int64),
            "lxu_cache_weights": torch.zeros(0, 0),
        }
        for name, tensor in constants.items():
            self.register_buffer(name, tensor.to(self.current_device))

    def _cache_rows(self, load_factor: float, sets: int, reserved_bytes: float) -> int:
        """All tables are on the host if one is, so the cache also has room for those that were to be on the device."""
        rows = dict.fromkeys(EmbeddingLocation, 0)
        for (count, _), location in zip(self._shapes, self._locations, strict=True):
            rows[location] += count
        cached = rows[EmbeddingLocation.MANAGED_CACHING]
        cached = CACHE_WAYS * (sets or math.ceil(cached * load_factor / CACHE_WAYS)) if cached else 0
        if self.current_device.type == "cuda" and not sets:
            total = torch.cuda.get_device_properties(self.current_device).total_memory
            free = total - torch.cuda.memory_reserved(self.current_device) - int(reserved_bytes)
            row_bytes = max(dim for _, dim in self._shapes) * self.weights_precision.bit_rate() // 8
            cached = min(cached, max(free, 0) // row_bytes)
        return min(cached + rows[EmbeddingLocation.DEVICE], 2**31 - 2)

    def _place(self, device: torch.device, learning_rate: float) -> None:
        """Moves the tables and their optimizer. What was on the meta device becomes zeros."""
        native, saved = self._native, None
        if native.weight.is_meta:
            native.to_empty(device=device)
            if not native._on_host:  # Host memory comes zeroed.
                prefer_huge(native.weight.detach()).zero_()
        else:
            saved = self._optimizer.state_dict()
            native.to(device)
        native.requires_grad_()
        self._optimizer = optimizers.build(self.optimizer, self.optimizer_args, native.weight, learning_rate)
        if saved is not None and device.type != "meta":
            self._optimizer.load_state_dict(saved)
        self.current_device, self.use_cpu = device, device.type == "cpu"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._native._on_host:  # Else the state would return to the host at the first update, leaving views behind.
            self._place(self.current_device, self.get_learning_rate())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SplitTableBatchedEmbeddingBagsCodegen":
        """The tables follow a change of device. Their dtype is `weights_precision`, whatever the model's."""
        device, shares = effect(fn, self.current_device)
        if device != self.current_device:
            self._place(device, self.get_learning_rate())
        if shares:
            self._native.share_memory()
            for buffer in self._optimizer._states[self._native.weight].buffers:
                buffer.share_memory_()
        super()._apply(fn, recurse)
        for name, tensor in options.describe(self._shapes, self.feature_table_map).items():  # `to_empty` loses them.
            setattr(self, name, tensor.to(device))
        return self

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
        total_unique_indices: int | None = None,
        hash_zch_identities: Tensor | None = None,
        hash_zch_runtime_meta: Tensor | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """The three arguments before `vbe_output` serve only options that the constructor refuses."""
        native, sizes = self._native, batch_size_per_feature_per_rank
        if not torch.compiler.is_compiling():
            native.weight.requires_grad_(self.placeholder_autograd_tensor.requires_grad)
        weights = options.masked_weights(per_sample_weights, feature_requires_grad, indices, offsets, sizes)
        output = native.forward(self._empty.skip(indices, offsets, sizes), offsets, weights, sizes)
        if output.requires_grad and not torch.compiler.is_compiling() and ddp_awaits(self.placeholder_autograd_tensor):
            output = output + self.placeholder_autograd_tensor.sum()
        if self.optimizer_args.gradient_clipping and weights is not None and weights.requires_grad:
            # For the weights' gradient. The optimizer clamps that of the tables itself.
            output = _ClampGradient.apply(output, self.optimizer_args.max_gradient)
        if vbe_output is None and vbe_output_offsets is None:
            return output
        if vbe_output is None or vbe_output_offsets is None or sizes is None:
            raise ValueError("vbe_output, vbe_output_offsets and batch_size_per_feature_per_rank go together; give all")
        dims = [self.dims[table] for table in self.feature_table_map]
        return _scatter(output, dims, sizes, vbe_output, vbe_output_offsets)

    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        forward_stream: torch.cuda.Stream | None = None,
        batch_size_per_feature_per_rank: BatchSizes | None = None,
    ) -> None:
        """The lookup waits for this by itself, whatever its stream."""
        native = self._native
        if batch_size_per_feature_per_rank is not None and self.pooling_mode != PoolingMode.NONE:
            offsets = variable_batch.padded_offsets(native._spec, indices, offsets, batch_size_per_feature_per_rank)
        native.prefetch(indices, offsets)

    def flush(self) -> None:
        self._native.flush()

    def reset_cache_states(self) -> None:
        """Empties the cache. Changed rows are written back first."""
        self.flush()  # It warns if they overwrite what was written through older views.
        residence.release(self._native.weight)

    def _families(self) -> dict[str, Family]:
        """The weights, then the optimizer's states, as live tensors on the module's device."""
        weight, layout = self._native.weight, self._native._layout
        state = self._optimizer._states[weight]
        per_element = 1 + len(RULES[state.rule].element_states)
        families = {}
        for number, flat in enumerate([weight.detach(), *state.buffers[1:]]):
            starts = layout.starts if number < per_element else layout.first_rows
            shapes = self._shapes if number < per_element else [shape[:1] for shape in self._shapes]
            managed = EmbeddingLocation.MANAGED if number < per_element else EmbeddingLocation.DEVICE
            placements = [managed if number and own in _MANAGED else own for own in self._locations]
            families[_FAMILIES[number]] = Family(flat, starts, shapes, placements)
        return families

    def __getattr__(self, name: str) -> Any:
        """FBGEMM's flat buffers and their descriptions, such as `weights_dev` and `momentum1_physical_offsets`."""
        family_name, _, part = name.partition("_")
        if family_name not in _FAMILIES or "_optimizer" not in vars(self):
            return super().__getattr__(name)
        family = self._families().get(family_name) or Family(torch.empty(0, device=self.current_device), [], [], [])
        if part in checkpoint.BUFFERS.values():
            return family.buffer(part)
        by_table = {"offsets": list(family.starts), "placements": [int(own) for own in family.placements]}
        if part.removeprefix("physical_") not in by_table:
            return super().__getattr__(name)
        numbers = by_table[part.removeprefix("physical_")]
        if part.startswith("physical_"):
            return numbers
        dtype = torch.int64 if part == "offsets" else torch.int32
        return family.flat.new_tensor([numbers[table] for table in self.feature_table_map if numbers], dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        family, _, part = name.partition("_")
        if family in _FAMILIES and part in checkpoint.SUFFIXES:
            refuse(f"replacing {name}", "copy into it")
        if name == "optimizer_args" and "_optimizer" in vars(self):
            optimizers.check_mode(value)
            group, chosen = self._optimizer.param_groups[0], optimizers.options(self.optimizer, value)
            check_options({**chosen, "lr": group["lr"]})
            group.update(chosen)
        super().__setattr__(name, value)

    @property
    def iter(self) -> Tensor:
        """The number of updates so far, as a live tensor of one element."""
        return self._optimizer._states[self._native.weight].buffers[0][:1]

    def split_embedding_weights(self) -> list[Tensor]:
        self.flush()
        return self._families()["weights"].views()

    def init_embedding_weights_uniform(self, min_val: float, max_val: float) -> None:
        self.reset_cache_states()
        for table in self.split_embedding_weights():
            table.uniform_(min_val, max_val)

    def reset_embedding_weight_momentum(
        self, pruned_indices: Tensor, pruned_indices_offsets: Tensor, logical_table_ids: Tensor, buffer_ids: Tensor
    ) -> None:
        """Zeroes rows and their state: in table `logical_table_ids[i]`, those of segment `buffer_ids[i]`."""
        self.reset_cache_states()
        ends, families = pruned_indices_offsets.tolist(), self._families().values()
        for table, segment in zip(logical_table_ids.tolist(), buffer_ids.tolist(), strict=True):
            rows, count = pruned_indices[ends[segment] : ends[segment + 1]].long(), self._shapes[table][0]
            if (bad := rows[(rows < 0) | (rows >= count)]).numel():
                raise IndexError(f"pruned_indices has {int(bad[0])}, no row of table {table}; use 0 to {count - 1}")
            for family in families:
                family.views()[table].index_fill_(0, rows.to(self.current_device), 0)

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, its states. SGD has none, and gives an empty list."""
        self.flush()
        _, *states = self._families().values()
        return [list(own) for own in zip(*(family.views() for family in states), strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        rule = RULES[self._optimizer._rule]
        names = rule.element_states + rule.row_states
        return [dict(zip(names, states, strict=True)) for states in self.split_optimizer_states()]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        if not isinstance(buffer := getattr(self, state, None), Tensor):
            raise ValueError(f"there is no buffer named {state!r}; use a name such as 'momentum1_dev' or 'iter'")
        return buffer

    def get_states(self, prefix: str) -> tuple[Tensor, ...]:
        if prefix not in self._families():
            raise DoesNotHavePrefix(f"there is no state named {prefix!r}; use one of {list(self._families())}")
        return tuple(getattr(self, f"{prefix}_{part}") for part in ("dev", "host", "uvm", "placements", "offsets"))

    def get_all_states(self) -> list[tuple[Tensor, ...]]:
        return [self.get_states(prefix) for prefix in self._families()]

    def get_learning_rate(self) -> float:
        return float(self._optimizer.param_groups[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        group = self._optimizer.param_groups[0]
        if isinstance(lr, Tensor) or lr != group["lr"]:  # TorchRec sets it twice a step.
            check_options({"lr": lr})
            group["lr"] = float(lr)

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        for name in params_dict.keys() - _TUNABLE:
            refuse(f"updating the hyperparameter {name!r}", f"update only {', '.join(_TUNABLE)}")
        changes: dict[str, Any] = {name: value for name, value in params_dict.items() if name != "lr"}
        lr = params_dict.get("lr", self.get_learning_rate())
        check_options({"lr": lr})
        self.optimizer_args = self.optimizer_args._replace(**changes)
        self.set_learning_rate(lr)

    def set_optimizer_step(self, step: int) -> None:
        self.iter.fill_(step)

    def extra_repr(self) -> str:
        return f"{self._native.extra_repr()}, optimizer={self.optimizer.name}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        self.flush()
        for name, family in self._families().items():
            saved = family.save(self.feature_table_map)
            destination.update({f"{prefix}{name}_{suffix}": tensor for suffix, tensor in saved.items()})
        if optimizers.counts_steps(self.optimizer):
            destination[f"{prefix}iter"] = self.iter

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
        """Copies table by table, so the placements may differ from the saved ones. An error changes nothing."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        saved = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        keys = {name: [f"{name}_{suffix}" for suffix in checkpoint.SUFFIXES] for name in self._families()}
        needed = [key for own in keys.values() for key in own] + ["iter"] * optimizers.counts_steps(self.optimizer)
        known = {*needed, *self._parameters, *self._buffers, *checkpoint.CACHE_KEYS}
        missing_keys += [prefix + key for key in needed if key not in saved]
        unexpected_keys += [prefix + key for key in saved if key not in known]
        try:
            for key, own in options.describe(self._shapes, self.feature_table_map).items():
                if key in saved and saved[key].tolist() != own.tolist():
                    raise ValueError(f"{key} is {saved[key].tolist()}, not {own.tolist()}")
            found = {
                name: family.find(name, saved, self.feature_table_map)
                for name, family in self._families().items()
                if saved.keys() >= set(keys[name])
            }
        except ValueError as error:
            error_msgs.append(f"{prefix}{error}; build the same tables and optimizer as were saved")
            return
        if "weights" in found and self.current_device.type == "meta" and local_metadata.get("assign_to_params_buffers"):
            self.to_empty(device=found["weights"][0].device)
        self.reset_cache_states()
        families = self._families()
        for name, tables in found.items():
            for view, values in zip(families[name].views(), tables, strict=True):
                view.copy_(values)
        if "weights" in found:
            checkpoint.overlay_cache(families["weights"].views(), saved, self.feature_table_map)
        if "iter" in needed and "iter" in saved:
            self.iter.copy_(saved["iter"])


# These describe the tables to logs and streams, or tune optimizers that are refused anyway.
_WITHOUT_EFFECT = ("embedding_shard_info", "res_params", "ar_alpha", "ema_beta", "min_shrinkage")
_UNSUPPORTED = (
    *("ensemble_mode", "emainplace_mode", "counter_based_regularization", "cowclip_regularization"),
    *("uvm_non_rowwise_momentum", "stats_reporter_config", "multipass_prefetch_config", "global_weight_decay"),
    *("extra_optimizer_config", "tbe_input_multiplexer_config", "enable_raw_embedding_streaming", "is_qr_tbe"),
    "preallocated_host_buffers",
)


def _check_others(others: dict[str, Any], state_dtypes: dict[str, SparseType] | None) -> None:
    for name in others.keys() - {*_WITHOUT_EFFECT, *_UNSUPPORTED}:
        raise TypeError(f"SplitTableBatchedEmbeddingBagsCodegen takes no argument {name!r}; remove it")
    refuse_options(**{name: others.get(name) for name in _UNSUPPORTED})
    if any(precision != SparseType.FP32 for precision in (state_dtypes or {}).values()):
        refuse(f"optimizer_state_dtypes={state_dtypes!r}", "keep the state in FP32")


class _ClampGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, limit: float) -> Tensor:
        ctx.limit = limit
        return output.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.clamp(-ctx.limit, ctx.limit), None


def _scatter(flat: Tensor, dims: list[int], sizes: BatchSizes, output: Tensor, starts: Tensor) -> Tensor:
    """Writes the blocks of a variable-batch result into the caller's buffer, from `starts[rank][feature]` on."""
    counts = [own[rank] * dim for rank in range(len(sizes[0])) for own, dim in zip(sizes, dims, strict=True)]
    if output.dtype != flat.dtype or starts.numel() != len(counts) or output.numel() < flat.numel():
        raise ValueError(
            f"vbe_output has {output.numel()} of {output.dtype} and vbe_output_offsets has {starts.numel()} entries; "
            f"give at least {flat.numel()} of {flat.dtype}, and an offset for each of {len(counts)} ranks x features"
        )
    block, within = spread(upload(counts, flat.device), flat.shape[0])
    places = starts.to(flat.device).flatten()[block] + within
    places = checked(places, output.numel(), "the places that vbe_output_offsets gives", "the size of vbe_output")
    return (output if output.dim() == 1 else output.view(-1)).index_copy_(0, places, flat)
