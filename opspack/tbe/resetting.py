"""Starts chosen rows of a table afresh."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from opspack.tbe import checkpoint, observers
from opspack.tbe.dynamic import hashing
from opspack.tbe.dynamic import ops as dynamic
from opspack.tbe.initializers import fill
from opspack.tbe.kernels.records import Sorted


def reset_rows(module: Any, name: str, ids: Tensor, optimizer: Optimizer | None) -> None:
    """`TableModule.reset_rows`."""
    weight, layout = module.weight, module._layout
    number = layout.number(name)
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"ids must be an int32 or int64 tensor, got {getattr(ids, 'dtype', type(ids).__name__)}")
    if type(weight.data) is not Tensor:
        raise NotImplementedError("reset_rows cannot write to tables that FSDP2 has sharded; load a state dict instead")
    ids = ids.to(weight.device, torch.int64).unique()
    with observers.exclusive(weight), torch.no_grad():
        rows, values = (_dynamic if number in layout.dynamic else _ordinary)(module, number, ids[ids != -1])
        states, initial = _states(optimizer, weight, name)
        table, segments = module.table(name), rows.new_zeros((len(layout.tables), 2), dtype=torch.int32)
        segments[number, 1] = segments[number + 1 :, 0] = len(rows)
        with observers.updating(weight, Sorted(torch.stack([rows, rows], 1).int(), values[:0], segments)):
            table[rows.to(table.device)] = values.to(table.device, table.dtype)
            for state in states:
                state[rows.to(state.device)] = initial


def _dynamic(module: Any, number: int, ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rows of the ids that the table holds, and their initial values."""
    layout = module._layout
    dynamic.follow_writes(module._maps, layout)
    rows = dynamic.rows_of(module._maps, layout, number, ids)
    return rows[rows >= 0], hashing.initial_rows(layout.dynamic[number], ids[rows >= 0])


def _ordinary(module: Any, number: int, rows: Tensor) -> tuple[Tensor, Tensor]:
    table = module._layout.tables[number]
    if (bad := rows[(rows < 0) | (rows >= table.rows)]).numel():
        raise IndexError(f"ids has {int(bad[0])}, no row of table {table.name!r}; use 0 to {table.rows - 1}")
    if table.name in module._inits:  # It may give each row its own values, so it fills a whole copy.
        module._inits.check()
        fill(table.name, module._inits[table.name], whole := module.table(table.name).clone())
        return rows, whole[rows.to(whole.device)]
    values = rows.new_empty((len(rows), table.dim), dtype=torch.float32).uniform_(-(table.rows**-0.5), table.rows**-0.5)
    for padded, row in module._padding_rows():
        values[(rows == row) & (padded == number)] = 0
    return rows, values


def _states(optimizer: Optimizer | None, weight: Tensor, name: str) -> tuple[list[Tensor], float]:
    """The table's states, and what they start from."""
    if optimizer is None:
        return [], 0
    group = next((own for own in optimizer.param_groups if any(p is weight for p in own["params"])), {})
    if "format_version" not in group:
        raise ValueError(f"optimizer must be the one of opspack.optim that trains table {name!r}; pass that, or None")
    states = [state for key, state in optimizer.state[weight].items() if key.startswith(checkpoint.key(name, ""))]
    return states, float(group.get("initial_accumulator_value", 0))
