"""Edits an exported program so that libopspack.so can run it: each op becomes a call, and the tables leave it."""

import copy
import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from opspack.runtime import private
from opspack.runtime.operators import LAUNCHERS
from opspack.runtime.private import pytree
from opspack.serving.calls import Call, Calls, Slot, refusal
from opspack.serving.signatures import Wanted, size_of

_TABLE_ARGUMENTS = {
    "opspack::tbe_lookup": "weight",
    "opspack::tbe_dot": "weight",
    "opspack::quantized_lookup": "weight",
    "opspack::dynamic_find": "maps",
}
_LIBTORCH = ("aten", "prims", "quantized", "_quantized", "mkldnn", "onednn", "profiler", "export")
_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)

_Stored = dict[fx.Node, str]
"""The nodes of a graph that are parameters or buffers, and their names."""


def _ops(module: fx.GraphModule) -> Iterator[Any]:
    graphs = (own.graph for own in module.modules() if isinstance(own, fx.GraphModule))
    return (node.target for graph in graphs for node in graph.nodes if isinstance(node.target, private.OpOverload))


def _is_foreign(op: Any) -> bool:
    return op.namespace not in _LIBTORCH and op.name() not in LAUNCHERS


def _without_composites(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Export keeps an op that only calls others, as those of `opspack.compat` do."""
    foreign = set(filter(_is_foreign, _ops(program.graph_module)))
    composites = [op for op in foreign if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd")]
    if not composites:
        return program
    known = torch.export.default_decompositions()
    return program.run_decompositions({op: known[op] for op in composites if op in known})


class Graph:
    """`module` is what AOTInductor compiles. `tables` has what the library keeps, and `specs` the layout of each."""

    def __init__(self, program: torch.export.ExportedProgram, calls: Calls) -> None:
        self.module: Any = _without_composites(program).module(check_guards=False)
        self.tables: dict[str, Tensor] = {}
        self.specs: dict[str, tuple[str, str]] = {}  # The op that reads it, and its spec.
        self._calls = calls
        self.others: dict[str, str] = {}  # For each parameter and buffer, an op that takes it and is no lookup.
        nodes = self.module.graph.find_nodes(op="get_attr")
        self._edit(self.module, {node: node.target for node in nodes if isinstance(self._get(node.target), Tensor)})
        self._drop_tables()

    def _get(self, name: str) -> Any:
        return functools.reduce(getattr, name.split("."), self.module)

    def _edit(self, module: fx.GraphModule, stored: _Stored) -> None:
        for node in list(module.graph.nodes):
            if node.target in _ALIASES and node.args[0] in stored:
                stored[node] = stored[node.args[0]]
            elif not (isinstance(node.target, private.HigherOrderOperator) and self._edit_inner(module, node, stored)):
                name = str(node.target)
                if isinstance(node.target, private.OpOverload) and node.target.name() in LAUNCHERS:
                    node = self._replace(module.graph, node, stored)
                elif ops := [op for op in (node.target, *node.args[:1]) if isinstance(op, private.OpOverload)]:
                    self._check_other(ops[0])
                self.others |= {stored[own]: name for own in node.all_input_nodes if own in stored}
        module.recompile()

    @staticmethod
    def _check_other(op: Any) -> None:
        if op.name() in LAUNCHERS:
            raise refusal(op.name(), "it writes in place, and the program has been decomposed")
        if _is_foreign(op):
            raise refusal(op.name(), "it is neither libtorch's nor opspack's")

    def _edit_inner(self, module: fx.GraphModule, node: fx.Node, stored: _Stored) -> bool:
        """The graphs of `no_grad`, `autocast`, `cond` and their like take the op's last arguments."""
        leaves = pytree.tree_leaves(node.args)
        names = [
            str(own.target) for own in leaves if isinstance(own, fx.Node) and own.op == "get_attr" and own not in stored
        ]
        for name in names:
            inner: Any = copy.deepcopy(module.get_submodule(name))  # The program has it too.
            setattr(module, name, inner)
            pairs = zip(reversed(inner.graph.find_nodes(op="placeholder")), reversed(leaves), strict=False)
            self._edit(inner, {own: stored[outer] for own, outer in pairs if outer in stored})
        return bool(names)

    def _replace(self, graph: fx.Graph, node: fx.Node, stored: _Stored) -> fx.Node:
        op: Any = node.target
        name, schema = op.name(), private.schema_of(op)
        given: dict[str, Any] = dict(zip((own.name for own in schema.arguments), node.args, strict=False)) | dict(
            node.kwargs
        )
        written = [own.name for own in schema.arguments if own.is_write]
        if written and schema.returns:
            raise refusal(name, "it is a step of training")
        tables, tensors, sizes = list[Wanted](), dict[Wanted, fx.Node](), list[fx.Node]()

        def slot(argument: str, value: fx.Node) -> Any:
            example = value.meta["val"]
            if argument == _TABLE_ARGUMENTS.get(name) and value in stored:
                table = self.tables[stored[value]] = self._get(stored[value])
                self.specs[stored[value]] = name, given["spec"]
                tables.append(Wanted.like(stored[value], table))
                return Slot("table", len(tables) - 1)
            if isinstance(example, Tensor):
                tensors[Wanted.like(f"{argument} of {name} (its tensor {len(tensors)})", example)] = value
                return Slot("tensor", len(tensors) - 1)
            if not isinstance(example, int | torch.SymInt):
                raise refusal(name, f"its {argument} is computed by the program, and is no integer")
            if isinstance(size_of(example), int):
                return size_of(example)
            sizes.append(value)
            return Slot("size", len(sizes) - 1)

        bound = {own: fx.node.map_arg(given[own], functools.partial(slot, own)) for own in written}
        count = len(tensors)
        bound |= {own: fx.node.map_arg(given[own], functools.partial(slot, own)) for own in given if own not in bound}
        arguments = [bound[own.name] for own in schema.arguments]
        number = self._calls.add(Call(name, arguments, tables, list(tensors), count, len(sizes), op))
        inputs, numbers = list(tensors.values()), list[Any]([*sizes, self._calls.id_of(number)])
        with graph.inserting_before(node):
            if written:
                call = result = graph.call_function(
                    torch.ops.opspack_package.call_.default, (inputs[:count], inputs[count:], numbers)
                )
            else:
                call = result = graph.call_function(torch.ops.opspack_package.call.default, (inputs, numbers))
                if isinstance(node.meta["val"], Tensor):
                    result = graph.call_function(operator.getitem, (call, 0))
        result.meta = node.meta
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        return call

    def _drop_tables(self) -> None:
        for name, table in self.tables.items():
            if name in self.others:
                reason = f"it uses the tables of {name} outside a lookup; read them by matrix(), and write by deltas"
                raise refusal(self.others[name], reason)
            *path, last = name.split(".")
            owner = self._get(".".join(path)) if path else self.module
            delattr(owner, last)
            owner.register_buffer(last, table.new_zeros(1).detach())  # An inner graph may still be handed it.
        for node in reversed(self.module.graph.nodes):
            is_table = node.op == "get_attr" and node.target in self.tables
            if (is_table or node.target in _ALIASES) and not node.users:
                self.module.graph.erase_node(node)
            elif is_table:
                node.meta.pop("val", None)
        self.module.recompile()
