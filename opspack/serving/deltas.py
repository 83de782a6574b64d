"""What a package needs to take deltas: a call that writes each table's rows, and the names of the dense weights."""

from typing import Any

import torch

from opspack.quantized import stamps
from opspack.quantized.conversion import plain_name
from opspack.quantized.layout import PackedLayout
from opspack.serving.calls import Call, Calls, Slot
from opspack.serving.graph import Graph
from opspack.serving.signatures import Wanted, dtype_name


def modules(program: torch.export.ExportedProgram, graph: Graph, calls: Calls) -> dict[str, Any]:
    """The quantized modules that follow a tracker, by their paths."""
    found = {}
    for name, (op, spec) in graph.specs.items():
        if op == "opspack::quantized_lookup" and (stamp := stamps.read(graph.tables[name])).origin:
            layout, weight = PackedLayout.of(spec.partition("|")[0]), Wanted.like(name, graph.tables[name])
            tables = {own.name: _table(calls, layout, n, weight) for n, own in enumerate(layout.plain.tables)}
            # Of the paths of a shared module, export may use any, but a delta has the first.
            address = graph.tables[name].data_ptr()
            first = next((key for key, own in program.state_dict.items() if own.data_ptr() == address), name)
            path = _owner(name) if first in graph.specs or _owner(first) in found else _owner(first)
            found[path] = {**stamp._asdict(), "tables": tables}
    return found


def _owner(name: str) -> str:
    return plain_name(name.rpartition(".")[0])


def out_of_reach(graph: Graph) -> list[int]:
    """The origins of modules that the program reads by no lookup, so that their tables are AOTInductor's constants."""
    buffers = dict(graph.module.named_buffers(remove_duplicate=False))
    found = (buffers[name] for name in graph.others if name in buffers and name.rpartition(".")[2] == "weight")
    return [stamps.read(own).origin for own in found if own.dtype == torch.uint8 and own.dim() == 1 and len(own) > 64]


def _table(calls: Calls, layout: PackedLayout, number: int, weight: Wanted) -> dict[str, Any]:
    size, is_dynamic = layout.row_bytes[number], number in layout.plain.dynamic
    rows = Wanted("rows", torch.int64, weight.device, ["count"])
    tensors = [rows, Wanted("packed", torch.uint8, weight.device, ["count", size])]
    tensors += [rows._replace(name="ids")] if is_dynamic else []
    op = "opspack::quantized_write_ids_" if is_dynamic else "opspack::quantized_write_rows_"
    arguments = Slot("table", 0), *(Slot("tensor", n) for n in range(len(tensors))), layout.spec, number, True
    return {
        "format": layout.formats[number].name,
        "rows": layout.plain.tables[number].rows,
        "bytes": size,
        "is_dynamic": is_dynamic,
        "on_gpu": weight.device.type == "cuda",
        "call": calls.add(Call(op, arguments, [weight], tensors)),
    }


def dense_weights(program: torch.export.ExportedProgram, graph: Graph) -> dict[str, Any]:
    return {
        plain_name(name): {
            "constant": name,
            "dtype": dtype_name(weight.dtype),
            "is_float": weight.is_floating_point(),
            "sizes": weight.shape,
            "strides": weight.stride(),
            "on_gpu": weight.is_cuda,
        }
        for name, weight in program.state_dict.items()
        if name not in graph.tables
    }
