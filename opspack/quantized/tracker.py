"""`RowTracker`."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from opspack.quantized import codec, conversion, dynamic, stamps
from opspack.quantized.delta import Delta, ModuleChanges, TableChanges
from opspack.quantized.layout import Format, choose_formats
from opspack.quantized.packed import label
from opspack.tbe import observers
from opspack.tbe.base import TableModule
from opspack.tbe.host import placement, row_cache
from opspack.tbe.layout import Layout
from opspack.transfer.host_memory import wait_for

_Changes = dict[str, tuple[Tensor, ...]]


class RowTracker:
    """Records which rows of a training module change, so that only those need to be sent to its served copies.

    It adds one kernel to each step, with no host sync. It starts with no row changed, and stops when it is deleted. If
    a CUDA graph has captured a tracked step, keep the tracker as long as the graph.

    Args:
        module: the trained module, or a model that holds some.
        scan: whether `take` and `publish` read all rows and compare their checksums, to find writes that torch does
            not report: through `.data` or NumPy, or by a graph's replay. That takes 5 bytes for each row on the
            module's device, and not 1.
    """

    def __init__(self, module: nn.Module, *, scan: bool = False) -> None:
        self._modules = conversion.trained_modules("module", module)
        self._model = conversion.unwrapped(module)
        self._followers = {path: _Follower(own, scan) for path, own in self._modules.items()}
        self._since = stamps.start(self._modules.values())

    def publish(self, formats: str | Mapping[str, str], *, dense: bool = True) -> Delta:
        """What has changed since the last call, for copies that `opspack.quantize` made after the tracker was.

        This waits for the GPU, and other threads' updates of tables wait for it. If it raises, the next call covers
        those changes too.

        Args:
            formats: those of the served copies.
            dense: whether to include all of the model's other parameters and buffers.
        """
        chosen, modules = conversion.share_out(self._modules, formats), {}
        with contextlib.ExitStack() as stack:
            for path, follower in self._followers.items():
                changes, tables = stack.enter_context(follower.taking(chosen[path])), {}
                for name, own in changes.items():
                    rows, packed, *more = (tensor.detach().cpu() for tensor in own)
                    tables[name] = TableChanges(rows, packed, *(more or (rows.new_empty(0), rows.new_empty(0))))
                modules[path] = ModuleChanges(stamps.of(follower.module).origin, chosen[path], tables)
            weights = conversion.dense_entries(self._model) if dense else {}
            weights = {name: value.to("cpu", copy=True) for name, value in weights.items()}
            delta = Delta(self._since, stamps.advance(self._modules.values()), modules, weights)
        self._since = delta.sequence
        return delta

    def take(self, formats: str | Mapping[str, str] | None = None) -> dict[str, tuple[Tensor, ...]]:
        """The rows that have changed since the last call: for each table that has any, their numbers and their values.

        The values are for `update_rows`. Given the `formats` of the served copy, they are packed instead, for
        `update_packed_rows`, and so are smaller. This waits for the GPU, and other threads' updates wait for it. If it
        raises, the next call returns those rows too. To `publish`, a call counts as a delta that was lost.

        A dynamic table has a named tuple of four: `rows`, `values`, the `ids` in those rows, and the `removed` ids.
        """
        if len(self._followers) > 1:
            raise ValueError(
                f"this tracker follows {len(self._followers)} embedding modules, but take() has the tables of one; "
                "call publish(), or make a tracker for each"
            )
        with next(iter(self._followers.values())).taking(formats) as changes:
            self._since = stamps.advance(self._modules.values())
        return changes


class _Follower:
    """The changed rows of one module."""

    def __init__(self, module: TableModule, scan: bool) -> None:
        self.module, self.layout, weight = module, module._layout, module.weight
        self._changed = observers.ChangedRows(weight, self.layout)
        with observers.exclusive(weight):
            self._checksums = _checksums(self.layout, _settle(weight)) if scan else None
            self._owners = dynamic.Snapshot(module)
            wait_for(weight.device)

    @contextlib.contextmanager
    def taking(self, formats: str | Mapping[str, str] | None) -> Iterator[_Changes]:
        """If the block raises, they still count as changed."""
        layout, weight = self.layout, self.module.weight
        chosen = [None] * len(layout.tables) if formats is None else choose_formats(layout, formats)
        taken = None
        try:
            with observers.exclusive(weight):
                flags, owners = self._flags(weight), dynamic.Snapshot(self.module)
                owners.flag_changes(self._owners, flags)
                taken = flags.clone()
                changes = owners.with_ids(self._owners, _read(layout, weight, taken, chosen))
                flags.zero_()
                wait_for(weight.device)  # The next update may be on another stream.
                yield changes
                self._owners = owners
        except BaseException:
            if taken is not None:
                with observers.exclusive(weight):
                    flags.masked_fill_(taken, True)
            raise

    def _flags(self, weight: Tensor) -> Tensor:
        """Each piece of evidence becomes flags before it is dropped, so an interrupt loses none."""
        if weight is not self._changed.weight():
            changed = observers.ChangedRows(weight, self.layout)
            changed.note(weight, None)
            self._changed = changed
        flags = self._changed.flags(weight)
        settled = _settle(weight)  # Second, so that it waits for every write that the flags count.
        if self._checksums is not None:
            checksums = _checksums(self.layout, settled)
            flags |= self._checksums.is_meta or checksums != self._checksums.to(weight.device)
            self._checksums = checksums
        return flags


def _settle(weight: Tensor) -> Tensor:
    """The weight, detached, once the updates of every stream are in it. A cache keeps its rows."""
    if rows := row_cache.find(weight):
        rows.flush()
    wait_for(weight.device)
    return weight.detach()


def _checksums(layout: Layout, weight: Tensor) -> Tensor:
    """The top half of each row's bits times random 64-bit factors, which misses one change in 2**31 at most."""
    factors = torch.empty(max(table.dim for table in layout.tables), dtype=torch.int64, device="cpu")
    factors = factors.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(weight.device)
    bits = weight.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[weight.element_size()])
    result = weight.new_empty(layout.total_rows, dtype=torch.int32)
    for table, own in zip(layout.split(bits), layout.split_rows(result), strict=True):
        for chunk in codec.chunks(*table.shape):
            own[chunk] = table[chunk].to(torch.int64, copy=True).mul_(factors[: table.shape[1]]).sum(1) >> 32
    return result


def _read(layout: Layout, weight: Tensor, flags: Tensor, formats: Sequence[Format | None]) -> _Changes:
    changes: _Changes = {}
    stored = placement.on_host(weight)
    for number, (own, format) in enumerate(zip(layout.split_rows(flags), formats, strict=True)):
        if len(rows := own.nonzero()[:, 0].to(stored.device)):
            source = layout.view(stored, number)
            values = source[rows] if format is None else _pack_rows(source, rows, format)
            changes[layout.tables[number].name] = rows, values
    return changes


def _pack_rows(source: Tensor, rows: Tensor, format: Format) -> Tensor:
    packed = source.new_empty((len(rows), format.row_bytes(source.shape[1])), dtype=torch.uint8)
    for chunk in codec.chunks(len(rows), source.shape[1]):
        packed[chunk] = codec.pack(source[rows[chunk]], format)
    return label(packed, format, source.shape[1])
