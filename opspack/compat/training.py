"""`SplitTableBatchedEmbeddingBagsCodegen`: tables with an optimizer that steps in backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opspack.compat import checkpoint, optimizers, options, split_state
from opspack.compat.base import CachingModule, effect
from opspack.compat.checkpoint import FAMILIES, Family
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
from opspack.compat.errors import RuntimeValueError, raises_either
from opspack.compat.placement import MANAGED, Part, Placement, make_parts
from opspack.compat.training_options import check_others, count_cache_rows
from opspack.compat.unsupported import refuse, refuse_options
from opspack.compat.vectors import flat
from opspack.optim.group import check_options
from opspack.sparse.bounds import checked
from opspack.sparse.select import spread, upload
from opspack.tbe import variable_batch
from opspack.tbe.base import ddp_awaits
from opspack.tbe.layout import Layout, make_spec
from opspack.tbe.rules import RULES
from opspack.tbe.variable_batch import BatchSizes

_TUNABLE = ("lr", "eps", "beta1", "beta2", "weight_decay")


class DoesNotHavePrefix(RuntimeValueError):
    """The optimizer has no state of the name that `get_states` was given."""


@raises_either
class SplitTableBatchedEmbeddingBagsCodegen(CachingModule):
    """FBGEMM's training module. Its tables start as zeros, and backward updates them. See docs/fbgemm.md."""

    _FIXED = (*CachingModule._FIXED, "optimizer", "stochastic_rounding", "weights_precision")
    _placement: Placement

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
        check_others(others, optimizer_state_dtypes)
        split_state.refuse_other_layouts(type(self))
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

        cached = not enforce_hbm and EmbeddingLocation.MANAGED_CACHING in self._locations
        if cached and cache_algorithm != CacheAlgorithm.LRU:
            refuse(f"cache_algorithm={cache_algorithm!r}", "use LRU")
        if cached and cache_precision not in (None, weights_precision):
            refuse(f"cache_precision={cache_precision!r}", "use that of the weights")
        spec = make_spec(
            options.tables(self._shapes, table_names),
            feature_table_map,
            pooling=options.pooling(pooling_mode),
            kernel=options.kernel(self.is_experimental),
            bounds=options.bounds(bounds_check_mode),
        )
        sizing = cache_load_factor, cache_sets, cache_reserved_memory
        cache_rows = count_cache_rows(embedding_specs, weights_precision, self.current_device, *sizing) if cached else 0
        self._placement = self._lay_out(spec, enforce_hbm, cache_rows)

        layout = Layout.of(spec)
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
        self._place(self.current_device, learning_rate)

    def _lay_out(self, spec: str, enforce_hbm: bool, cache_rows: int) -> Placement:
        parts = make_parts(
            spec,
            [location in MANAGED and not enforce_hbm for location in self._locations],
            [location == EmbeddingLocation.MANAGED_CACHING for location in self._locations],
            cache_rows,
            dtype=options.float_dtype("weights_precision", self.weights_precision),
            output_dtype=options.float_dtype("output_dtype", SparseType.from_int(self.output_dtype)),
        )
        return Placement(spec, self._shapes, self._locations, parts)

    def _move(self, device: torch.device, learning_rate: float) -> None:
        self._placement.move(
            device, lambda own: optimizers.build(self.optimizer, self.optimizer_args, own, learning_rate)
        )
        self.current_device, self.use_cpu = device, device.type == "cpu"

    def _place(self, device: torch.device, learning_rate: float) -> None:
        """Moves the tables and their optimizer. What was on the meta device gets its first values."""
        is_new = self._placement.is_meta and device.type != "meta"
        self._move(device, learning_rate)
        if is_new:
            split_state.initialize(self._placement.families(), self.feature_table_map, self.use_cpu)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_native" in state:
            self._adopt_single_module()
        elif self._placement.has_host_part:
            # Else the state would return to the host at the first update, leaving views behind.
            self._move(self.current_device, self.get_learning_rate())

    def _adopt_single_module(self) -> None:
        """Release 0.1 pickled one native module. If any table was managed, it had all of them on the host."""
        native = vars(self).pop("_native")
        part = Part(native, list(range(len(self._shapes))))
        part.optimizer = vars(self).pop("_optimizer")
        stored = self._placement = Placement(native._spec, self._shapes, self._locations, [part])
        if not stored.has_host_part:
            return
        places = zip(self._shapes, self._locations, strict=True)
        added = sum(rows for (rows, _), location in places if location == EmbeddingLocation.DEVICE)
        rate = self.get_learning_rate()
        self._placement = self._lay_out(native._spec, False, max(native._cache_rows - added, 0))
        self._move(self.current_device, rate)
        for family, old in zip(self._placement.families().values(), stored.families().values(), strict=True):
            for view, values in zip(family.views(), old.views(), strict=True):
                view.copy_(values)
        for own in self._placement.parts:
            own.states[0].copy_(part.states[0])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SplitTableBatchedEmbeddingBagsCodegen":
        """The tables follow a change of device. Their dtype is `weights_precision`, whatever the model's."""
        device, shares = effect(fn, self.current_device)
        if device != self.current_device:
            self._place(device, self.get_learning_rate())
        if shares:
            self._placement.share_memory()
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
        placement, args, sizes = self._placement, self.optimizer_args, batch_size_per_feature_per_rank
        if not torch.compiler.is_compiling():
            for part in placement.parts:
                part.native.weight.requires_grad_(self.placeholder_autograd_tensor.requires_grad)
            if torch.is_grad_enabled():
                placement.share_steps()  # The program may have written to `iter`.
        indices, offsets = flat(indices), flat(offsets)
        weights = options.masked_weights(per_sample_weights, feature_requires_grad, indices, offsets, sizes)
        batch = self._empty.skip(indices, offsets, sizes), offsets, weights
        lookup = functools.partial(placement.lookup, limit=args.max_gradient if args.gradient_clipping else None)
        output = lookup(*batch) if sizes is None else variable_batch.lookup(lookup, placement.spec, *batch, sizes)
        if output.requires_grad and not torch.compiler.is_compiling() and ddp_awaits(self.placeholder_autograd_tensor):
            output = output + self.placeholder_autograd_tensor.sum()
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
        indices, offsets, sizes = flat(indices), flat(offsets), batch_size_per_feature_per_rank
        if sizes is not None and self.pooling_mode != PoolingMode.NONE:
            offsets = variable_batch.padded_offsets(self._placement.spec, indices, offsets, sizes)
        self._placement.prefetch(indices, offsets)

    def flush(self) -> None:
        self._placement.flush()

    def reset_cache_states(self) -> None:
        """Empties the cache. Changed rows are written back first."""
        self._placement.empty_cache()

    def _families(self) -> dict[str, Family]:
        return self._placement.families()

    def _groups(self) -> list[dict[str, Any]]:
        """The parameter group of each part. They are kept equal."""
        return [part.optimizer.param_groups[0] for part in self._placement.parts]

    def __getattr__(self, name: str) -> Any:
        """FBGEMM's flat buffers and their descriptions, such as `weights_dev` and `momentum1_physical_offsets`."""
        family_name, _, part = name.partition("_")
        if family_name not in FAMILIES or "_placement" not in vars(self):
            return super().__getattr__(name)
        family = self._families().get(family_name) or Family([torch.empty(0, device=self.current_device)], [], [], [])
        if part in checkpoint.BUFFERS.values():
            return family.buffer(part)
        by_table = {"offsets": list(family.starts), "placements": [int(own) for own in family.placements]}
        if part.removeprefix("physical_") not in by_table:
            return super().__getattr__(name)
        numbers = by_table[part.removeprefix("physical_")]
        if part.startswith("physical_"):
            return numbers
        dtype = torch.int64 if part == "offsets" else torch.int32
        return family.flats[0].new_tensor([numbers[table] for table in self.feature_table_map if numbers], dtype=dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        family, _, part = name.partition("_")
        if family in FAMILIES and part in checkpoint.SUFFIXES:
            refuse(f"replacing {name}", "copy into it")
        if name == "optimizer_args" and "_placement" in vars(self):
            optimizers.check_mode(value)
            chosen = optimizers.options(self.optimizer, value)
            check_options({**chosen, "lr": self.get_learning_rate()})
            for group in self._groups():
                group.update(chosen)
        super().__setattr__(name, value)

    @property
    def iter(self) -> Tensor:
        """The number of updates so far, as a live tensor of one element."""
        return self._placement.steps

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
        ends, families = flat(pruned_indices_offsets).tolist(), self._families().values()
        for table, segment in zip(flat(logical_table_ids).tolist(), flat(buffer_ids).tolist(), strict=True):
            rows, count = flat(pruned_indices)[ends[segment] : ends[segment + 1]].long(), self._shapes[table][0]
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
        rule = RULES[self._placement.parts[0].optimizer._rule]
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
        return float(self._groups()[0]["lr"])

    def set_learning_rate(self, lr: float) -> None:
        groups = self._groups()
        if isinstance(lr, Tensor) or lr != groups[0]["lr"]:  # TorchRec sets it twice a step.
            check_options({"lr": lr})
            for group in groups:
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
        self._placement.share_steps()

    def extra_repr(self) -> str:
        return (
            f"{'; '.join(part.native.extra_repr() for part in self._placement.parts)}, optimizer={self.optimizer.name}"
        )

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
            self._placement.share_steps()


def _scatter(blocks: Tensor, dims: list[int], sizes: BatchSizes, output: Tensor, starts: Tensor) -> Tensor:
    """Writes the blocks of a variable-batch result into the caller's buffer, from `starts[rank][feature]` on."""
    counts = [own[rank] * dim for rank in range(len(sizes[0])) for own, dim in zip(sizes, dims, strict=True)]
    if output.dtype != blocks.dtype or starts.numel() != len(counts) or output.numel() < blocks.numel():
        raise ValueError(
            f"vbe_output has {output.numel()} of {output.dtype} and vbe_output_offsets has {starts.numel()} entries; "
            f"give at least {blocks.numel()} of {blocks.dtype}, and an offset for {len(counts)} ranks x features"
        )
    block, within = spread(upload(counts, blocks.device), blocks.shape[0])
    places = starts.to(blocks.device).flatten()[block] + within
    places = checked(places, output.numel(), "the places that vbe_output_offsets gives", "the size of vbe_output")
    return (output if output.dim() == 1 else output.view(-1)).index_copy_(0, places, blocks)
