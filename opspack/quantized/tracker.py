"""`RowTracker`."""

import functools
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from opspack.quantized import codec
from opspack.quantized.layout import Format, choose_formats
from opspack.tbe.marking import mark_rows_
from opspack.tbe.module import TableBatchedEmbedding
from opspack.tbe.observers import UPDATE_OBSERVERS
from opspack.tbe.records import Sorted


class RowTracker:
    """Records which rows of a training module change, so that only those need to be sent to its served copies.

    It takes a byte for each row on the module's device, and adds one kernel to each step, with no host sync. It starts
    with no row changed, and stops when it is deleted. To have a CUDA graph's steps tracked, make it before the capture
    and keep it as long as the graph.
    """

    _seen: tuple[int, torch.dtype]  # The weight's version and dtype when it was last accounted for.

    def __init__(self, module: TableBatchedEmbedding) -> None:
        if not isinstance(module, TableBatchedEmbedding):
            raise TypeError(
                f"module must be a TableBatchedEmbedding, got {type(module).__name__}; pass the trained one"
            )
        self._module, self._layout = module, module._layout
        self._flags = torch.zeros(self._layout.total_rows, dtype=torch.bool, device=module.weight.device)
        self._all_changed = False
        self._attach()

    def take(self, formats: str | Mapping[str, str] | None = None) -> dict[str, tuple[Tensor, Tensor]]:
        """The rows that have changed since the last call: for each table that has any, their numbers and their values.

        The values are for `update_rows`. Given the `formats` of the served copy, they are packed instead, for
        `update_packed_rows`, and so are smaller. This waits for the GPU.
        """
        layout, weight = self._layout, self._module.weight
        chosen = [None] * len(layout.tables) if formats is None else choose_formats(layout, formats)
        if weight is not self._weight():
            self._detach()
            self._attach()
            self._all_changed = True
        if self._all_changed or (weight._version, weight.dtype) != self._seen:
            self._flags.fill_(True)
        changes = {}
        settled = functools.cache(self._module._settled_weight)  # A cache is emptied once, and only if rows changed.
        for number, (flags, format) in enumerate(zip(layout.split_rows(self._flags), chosen, strict=True)):
            if len(rows := flags.nonzero()[:, 0]):
                table, source = layout.tables[number], layout.view(settled(), number)
                rows = rows.to(source.device)
                changes[table.name] = rows, source[rows] if format is None else _pack_rows(source, rows, format)
        self._flags.zero_()  # Only now, so that a failure above loses no change.
        self._all_changed, self._seen = False, (weight._version, weight.dtype)
        return changes

    def _attach(self) -> None:
        weight, observe = self._module.weight, weakref.WeakMethod(self._observe)

        def observer(touched: Sorted | None) -> None:
            if method := observe():
                method(touched)

        observers = UPDATE_OBSERVERS.setdefault(weight, [])
        observers.append(observer)
        self._detach = weakref.finalize(self, observers.remove, observer)
        self._weight, self._seen = weakref.ref(weight), (weight._version, weight.dtype)

    def _observe(self, touched: Sorted | None) -> None:
        weight, (version, dtype) = self._module.weight, self._seen
        # An update counts as one version. Any more are writes by something else, such as a torch.optim optimizer.
        self._all_changed |= touched is None or weight._version > version + 1 or weight.dtype != dtype
        self._seen = weight._version, weight.dtype
        if touched is not None:
            self._flags = self._flags.to(touched.entries.device)
            mark_rows_(self._flags, touched, self._layout.spec)


def _pack_rows(source: Tensor, rows: Tensor, format: Format) -> Tensor:
    packed = source.new_empty((len(rows), format.row_bytes(source.shape[1])), dtype=torch.uint8)
    for piece in codec.pieces(len(rows), source.shape[1]):
        packed[piece] = codec.pack(source[rows[piece]], format)
    return packed
