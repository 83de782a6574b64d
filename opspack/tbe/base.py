"""`TableModule`: what `TableBatchedEmbedding` and `EmbeddingDict` share."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from opspack.runtime import private
from opspack.runtime.eager import unobserved
from opspack.runtime.pages import prefer_huge
from opspack.runtime.state_dicts import LoadsWhole, apart, separate
from opspack.tbe import checkpoint, dot, features, resetting, shards, symbolic, table_options, views
from opspack.tbe.autograd import lookup
from opspack.tbe.dynamic import checkpoint as map_checkpoint
from opspack.tbe.dynamic import maps
from opspack.tbe.dynamic.ops import find, follow_writes, note_indexed
from opspack.tbe.host import placement, row_cache
from opspack.tbe.initializers import Initializers, fill
from opspack.tbe.kernels.records import Lookups
from opspack.tbe.layout import FLOAT_NAMES, FLOATS, SPEC_ATTRIBUTE, Layout, Table
from opspack.tbe.observers import notify_observers, updating
from opspack.tbe.token import Token
from opspack.transfer import host_memory

M = TypeVar("M", bound="TableModule")

IN_BACKWARD_HOOKS = WeakIdKeyDictionary()
"""For each weight that an optimizer updates during backward, the handle of its hook."""


class TableModule(LoadsWhole):
    """Holds tables in one flat weight. A subclass says how a batch names its lookups."""

    weight: nn.Parameter
    _version = checkpoint.FORMAT_VERSION
    _caches_states = True  # Whether a cached row's optimizer state is cached with it.
    _inits = Initializers()
    _dynamic = False  # Whether any table is. The buffer `_maps` then says which id has which row.
    _maps: Tensor

    def _build(
        self,
        spec: str,
        tables: list[Table],
        dtype: torch.dtype,
        output_dtype: torch.dtype | None,
        device: torch.device | str | int | None,
        location: str,
        cache_rows: int | None,
    ) -> None:
        for name, value in ("dtype", dtype), ("output_dtype", output_dtype or dtype):
            if value not in FLOATS:
                raise TypeError(f"{name} must be torch.float32, torch.float16 or torch.bfloat16, got {value!r}")
        self._spec, self.output_dtype = spec, output_dtype
        self._inits = Initializers({table.name: table.init for table in tables if table.init is not None})
        self._cache_rows, self._on_host = placement.check_options(location, cache_rows), location == "host"
        flat = self._allocate(torch.empty(0, dtype=dtype, device=device))
        self._set_weight(nn.Parameter(flat, requires_grad=bool(self._layout.trained)))
        self.reset_parameters()

    @classmethod
    def _from_weights(cls: type[M], weights: dict[str, Tensor], device: Any, **options: Any) -> M:
        """If all are frozen, the module is, so that `requires_grad_()` thaws it."""
        trains = any(weight.requires_grad for weight in weights.values())
        tables = [Table(name, *own.shape, trainable=own.requires_grad or not trains) for name, own in weights.items()]
        module = cls(tables, device="meta", **options).to_empty(device=device)
        if not module.weight.is_meta:
            module.load_state_dict({checkpoint.key(name): weight for name, weight in weights.items()})
        return module.requires_grad_(trains)

    def lookup(self, name: str, ids: Tensor) -> Tensor:
        """The rows `ids` of a table, as `[*ids.shape, dim]`. Its gradient adds to the others of the step, unreduced."""
        return symbolic.call(self, "_look_up_rows", name, ids)

    def matrix(self, name: str) -> Tensor:
        """A differentiable `[rows, dim]` copy of a table, as for a tied head. Only this table's gradient is dense."""
        return symbolic.call(self, "_look_up_rows", name)

    def dot(self, name: str, queries: Tensor, ids: Tensor) -> Tensor:
        """`[N, K]` products of `[N, dim]` queries with the rows `[N, K]` of a table, as for a sampled softmax.

        Neither it nor its backward makes a tensor of `[N, K, dim]`. The id -1 gives 0.
        """
        return symbolic.call(self, "_dot", name, queries, ids)

    def _dot(self, name: str, queries: Tensor, ids: Tensor) -> Tensor:
        dot.check(self._spec, name, self.weight.device, queries, ids)
        scores = self._lookup(*dot.bags(self._spec, name, ids), queries).view(ids.shape)
        return scores.to(torch.promote_types(queries.dtype, self.output_dtype or self.weight.dtype))

    def _look_up_rows(self, name: str, *ids: Tensor) -> Tensor:
        return features.look_up_rows(self._lookup, self._spec, name, self.weight.device, *ids)

    def _lookup(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        call: str = "",
        trainable: bool = True,
        queries: Tensor | None = None,
    ) -> Tensor:
        """As `features.Run`. With `queries`, it gives each row's product with its bag's query instead."""
        weight = self.weight if trainable else self.weight.detach()
        trains = not _is_exporting() and torch.is_grad_enabled() and weight.requires_grad
        if trains and not torch.compiler.is_compiling() and IN_BACKWARD_HOOKS.data and weight in IN_BACKWARD_HOOKS:
            _refuse_ddp(weight)
        if trains and weight.dtype == torch.float16:
            _fit_ddp(self._spec)
        token = None
        if trains and not torch.jit.is_tracing():  # A trace has dense gradients.
            token = self._token.empty if unobserved() else self._token
        if self._dynamic:
            mode = "train" if self.training else "read" if token is None else "evaluate"
            indices = find(self._maps, indices, offsets, self._spec + call, mode)
        if queries is not None:
            return dot.dot(weight, indices, offsets, queries, token, self._spec + call)
        name = FLOAT_NAMES.get(dtype := self.output_dtype or weight.dtype) or str(dtype)
        return lookup(weight, indices, offsets, per_sample_weights, token, self._spec + call, name)

    def _rows_ahead(self, layout: Layout, lookups: Lookups) -> Lookups:
        """For a prefetch. Bad ids are left for the lookup to report."""
        if not self._dynamic:
            return lookups
        return lookups._replace(indices=find(self._maps, lookups.indices, lookups.offsets, layout.unchecked, "read"))

    def table(self, name: str) -> Tensor:
        """A live `[rows, dim]` view of one table. It is detached, so it may be written to.

        With `location="host"` it is a CPU tensor, which is current until the next lookup or update. If FSDP2 has
        sharded the weight across ranks, it is a read-only copy, which all ranks must ask for together.
        """
        number = self._layout.number(name)
        checkpoint.watch_optimizers()
        return shards.read_only(self._layout.view(self._settled_weight(), number))

    def entries(self, name: str) -> tuple[Tensor, Tensor]:
        """The ids that a table holds, ascending, and a `[len(ids), dim]` copy of their rows. It waits for the GPU."""
        layout, table = self._layout, self.table(name)
        ids = rows = torch.arange(len(table), device=table.device)
        if (number := layout.number(name)) in layout.dynamic:
            ids, rows = (own.to(table.device) for own in maps.residents(maps.view(self._maps, layout, number)))
        return ids, table[rows]

    def id_stats(self, name: str) -> dict[str, int]:
        """For a dynamic table: the `"rows"` in use, and counts over its `"steps"` so far. It waits for the device.

        `"hits"` and `"misses"` count lookups. `"admissions"`, `"evictions"` and `"refusals"` count ids.
        """
        return maps.stats(self._maps if self._dynamic else self.weight, self._layout, name)

    def flush(self) -> None:
        """Waits until host memory has every update, and empties the cache.

        Until the next lookup or update, the tables and their optimizer state may be read and written by any means.
        """
        if self._on_host:
            placement.release(self.weight)
            host_memory.wait_for(self.weight.device)

    def cache_stats(self) -> dict[str, int]:
        """Counts so far: lookups whose row was cached as their forward began (`"hits"`) or was not (`"misses"`), and
        rows that were evicted (`"evictions"`). All are 0 without a cache. It waits for the device.
        """
        rows = row_cache.find(self.weight)
        return (rows.stats() if rows else row_cache.CacheStats(0, 0, 0))._asdict()

    @property
    def tables(self) -> views.Tables:
        """The `Table`s, as a sequence. `tables.<name>.weight` is `table(name)`, as the state dict's keys say."""
        tables, inits = self._layout.tables, self._inits
        tables = tuple(replace(table, init=inits[table.name]) if table.name in inits else table for table in tables)
        return views.Tables(tables, self._entries)

    def reset_parameters(self) -> None:
        """Calls each table's `init`, or draws it uniformly from within 1 / sqrt(rows) of zero, as DLRM does.

        The row of a `padding_idx` is then zeroed, unless its table has an `init`. Dynamic tables are emptied.
        """
        self._inits.check()
        placement.release(self.weight)
        with shards.writing(self.weight.detach()) as flat:
            self._layout.clear_gaps(flat)
            tables = self._layout.split(flat)
            for number, table in enumerate(tables):
                bound = len(table) ** -0.5
                table.zero_() if number in self._layout.dynamic else table.uniform_(-bound, bound)
            if self._dynamic:
                maps.clear_(self._maps, self._layout)
            for number, row in self._padding_rows():
                tables[number][row] = 0
            for name, init in () if flat.is_meta else self._inits.items():
                with torch.no_grad():
                    fill(name, init, tables[self._layout.number(name)])
        notify_observers(self.weight, None)

    def reset_rows(self, name: str, ids: Tensor, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Starts the rows of `ids` afresh, and their state in `optimizer` too. A tracker sees only those as changed.

        Ids that a dynamic table does not hold are left out. It waits for the GPU.
        """
        resetting.reset_rows(self, name, ids, optimizer)

    def extra_repr(self) -> str:
        layout = self._layout
        shown = [f"{table.name}: {table.rows} x {table.dim}" for table in layout.tables[:4]]
        more = [f"and {len(layout.tables) - 4} more"] if len(layout.tables) > 4 else []
        place = f", location='host', cache_rows={self._cache_rows}" if self._on_host else ""
        return f"[{', '.join(shown + more)}], {self._describe_features()}{place}"

    def _describe_features(self) -> str:
        raise NotImplementedError

    def _padding_rows(self) -> list[tuple[int, int]]:
        """The table and the row of each `padding_idx`."""
        return []

    @property
    def _fx_root(self) -> "TableModule":
        return self

    @property
    def _layout(self) -> Layout:
        return Layout.of(self._spec)

    def _entries(self, name: str) -> dict[str, Tensor]:
        return {"weight": self.table(name), **self._map_entries(name)}

    def _map_entries(self, name: str) -> dict[str, Tensor]:
        return map_checkpoint.entries(self._maps, self._layout, self._layout.number(name)) if self._dynamic else {}

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self._layout.numel,)
        return placement.zeros(shape, like.dtype, like.device) if self._on_host else prefer_huge(like.new_empty(shape))

    def _settled_weight(self) -> Tensor:
        """The weight, detached, where it is stored and with every update in it."""
        if not self._on_host:
            return self.weight.detach()
        placement.release(self.weight)
        return placement.on_host(self.weight)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name != "weight" or not isinstance(param, nn.Parameter) or param is self._parameters.get(name):
            return super().register_parameter(name, param)
        self._check_weight(param)
        if self._on_host and not hasattr(param, SPEC_ATTRIBUTE):
            param.data = placement.moved(param, param.dtype, param.device)
        self._set_weight(param)

    def _check_weight(self, weight: Tensor) -> None:
        if (spec := getattr(weight, SPEC_ATTRIBUTE, None)) is not None:
            # A row cache serves the features of one module.
            fits = spec == self._spec if self._on_host else Layout.of(spec).tables == self._layout.tables
            if not fits or getattr(weight, placement.HOST_ATTRIBUTE) != self._on_host:
                raise ValueError("weight belongs to a module of other tables or options; build both alike to share it")
        elif weight.shape != (self._layout.numel,) or weight.dtype not in FLOATS or not weight.is_contiguous():
            raise ValueError(
                f"weight must be a contiguous fp32, fp16 or bf16 tensor of shape {[self._layout.numel]} that holds all "
                f"tables, got {weight.dtype} {list(weight.shape)}; fill a table with table(name).copy_(values)"
            )

    def _set_weight(self, weight: nn.Parameter) -> None:
        if (old := self._parameters.get("weight")) is not None:
            placement.release(old)
        super().register_parameter("weight", weight)
        self._adopt_weight()

    def _adopt_weight(self) -> None:
        """Sets up what a copy or a conversion of the weight loses."""
        weight = self.weight
        checkpoint.MODULES.add(self)
        table_options.watch(self._layout)
        vars(weight).setdefault(SPEC_ATTRIBUTE, self._spec)  # Another module may have had the weight first.
        setattr(weight, placement.HOST_ATTRIBUTE, self._on_host)
        # GradScaler refuses fp16 gradients. A RowGradient only carries the label, so this costs no memory.
        weight.grad_dtype = torch.float32 if weight.dtype == torch.float16 else weight.dtype
        self._token = Token(torch.empty(0, device=weight.device))
        if self._layout.dynamic:
            held = getattr(weight, maps.MAPS_ATTRIBUTE, self._buffers.get("_maps"))
            self.register_buffer("_maps", maps.placed(held, self._layout, weight.device), persistent=False)
            setattr(weight, maps.MAPS_ATTRIBUTE, self._maps)
            self._dynamic = True
        self._cache = row_cache.find(weight)  # Only held. A shallow copy shares it.
        if self._cache_rows and not weight.is_meta and self._cache is None:
            self._cache = row_cache.RowCache(self._layout, weight, self._cache_rows, self._caches_states)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "TableModule":
        if self._on_host:
            # `fn` itself would put the tables in device memory, so it only shows where they are to be used.
            like = fn(self.weight.new_zeros(1))
            if like.is_cpu and like.is_shared():
                raise RuntimeError("tables with location='host' cannot be put in shared memory; use location='device'")
            if (like.dtype, like.device) == (self.weight.dtype, self.weight.device):
                return self
            placement.release(self.weight)
            # The weight keeps its version counter, so a GPU's view of it on the host needs another.
            moved = placement.moved(self.weight.data, like.dtype, like.device)
        grad, self.weight.grad, dtype = self.weight.grad, None, self.weight.dtype
        held = self._buffers.pop("_maps", None)  # They only follow the weight: `fn` might cast or empty them.
        try:
            return super()._apply((lambda t: moved if t is self.weight else fn(t)) if self._on_host else fn, recurse)
        finally:
            if held is not None:
                self._buffers["_maps"] = held.share_memory_() if held.is_cpu and self._is_shared() else held
            self._adopt_weight()
            if self.weight.dtype != dtype:
                notify_observers(self.weight, None)
            if grad is not None:
                self.weight.grad = grad.to(self.weight.device, self.weight.grad_dtype)

    def _is_shared(self) -> bool:
        return self.weight.is_cpu and self.weight.is_shared()

    def __getstate__(self) -> dict[str, Any]:
        self.flush()
        if self._dynamic:
            follow_writes(self._maps, self._layout)
        return {name: value for name, value in super().__getstate__().items() if name not in ("_token", "_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._on_host:
            self.weight.data = placement.moved(self.weight, self.weight.dtype, self.weight.device)
        self._adopt_weight()
        if self._dynamic:
            note_indexed(self._maps)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        checkpoint.watch_optimizers()
        settled = self._settled_weight()
        tables = self._layout.split(shards.gathered(self.weight if keep_vars else settled))
        for table, view in zip(self._layout.tables, tables, strict=True):
            destination[prefix + checkpoint.key(table.name)] = view if keep_vars else separate(view)
            for part, entry in self._map_entries(table.name).items():
                destination[prefix + checkpoint.key(table.name, part)] = entry if keep_vars else separate(entry)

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
        mine = {id(self.weight), id(self._buffers.get("_maps", self.weight))}
        saved = {key: value for key, value in state_dict.items() if key.startswith(prefix) and id(value) not in mine}
        assign = local_metadata.get("assign_to_params_buffers", False)
        found = checkpoint.match(layout, saved, prefix, local_metadata.get("version"), self.weight, assign)
        chosen = map_checkpoint.match(found, self._maps, layout, saved, prefix, assign) if self._dynamic else {}
        missing_keys += found.missing
        unexpected_keys += found.unexpected
        error_msgs += found.errors
        if found.errors or not found.tables or (self._is_loaded_strictly() and (missing_keys or unexpected_keys)):
            return
        if assign:
            self._convert(*checkpoint.assigned(found, self.weight))
        settled = self._settled_weight()
        with updating(self.weight, None), torch.inference_mode(settled.is_inference()), shards.writing(settled) as flat:
            pairs = [(layout.view(flat, layout.number(name)), shards.plain(own)) for name, own in found.tables.items()]
            copies = apart(pairs)
            layout.clear_gaps(flat)
            for target, values in copies:
                target.copy_(values)
            if chosen:
                map_checkpoint.load_(self._maps, layout, chosen)

    def _convert(self, device: torch.device, dtype: torch.dtype) -> None:
        """The tables share one buffer, so `assign=True` takes the checkpoint's device and dtype, and then copies."""
        weight = self.weight
        if self._on_host and not weight.is_meta:  # A checkpoint's CPU tensors say nothing of where lookups are to run.
            device = weight.device
        if (device, dtype) == (weight.device, weight.dtype):
            return
        if weight.is_meta:
            flat = self._allocate(torch.empty(0, dtype=dtype, device=device))
        else:
            settled = self._settled_weight()
            flat = placement.moved(settled, dtype, device) if self._on_host else settled.to(device, dtype)
        self._set_weight(nn.Parameter(flat, weight.requires_grad))


@private.called_while_tracing
def _is_exporting() -> bool:
    """An exported program holds the weight and not its cache, so this also flushes caches when it is true.

    Dynamo of torch 2.11 traces `is_exporting` as true in any compile, so it must call it instead.
    """
    if exporting := torch.compiler.is_exporting():
        row_cache.flush_all()
    return exporting


def ddp_awaits(parameter: Tensor) -> bool:
    """Whether this call runs inside a DistributedDataParallel that expects backward to reach `parameter`."""
    return id(parameter) in map(id, private.ddp_parameters())


@private.called_while_tracing
def _fit_ddp(spec: str) -> None:
    """DDP's buckets have the parameters' dtype. So under it, fp16 tables have an fp16 gradient like any parameter."""
    for weight in private.ddp_parameters():
        if getattr(weight, SPEC_ATTRIBUTE, None) == spec and weight.grad_dtype != weight.dtype:
            grad, weight.grad = weight.grad, None
            weight.grad_dtype = weight.dtype
            weight.grad = None if grad is None else grad.to(weight.dtype)


def _refuse_ddp(weight: Tensor) -> None:
    if ddp_awaits(weight):
        raise RuntimeError(
            "in_backward=True updates the tables before DistributedDataParallel can average their gradients, so the "
            "ranks would drift apart; use in_backward=False, or keep the TableBatchedEmbedding out of DDP"
        )
