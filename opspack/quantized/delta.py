"""`Delta`, its file, and how a model in Python applies one. `csrc/serving/delta.h` does the same for a package."""

import os
import traceback
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from opspack.quantized import conversion, dynamic, stamps, tensor_files
from opspack.quantized.module import QuantizedTableBatchedEmbedding
from opspack.runtime import faults, interrupts

_KIND, _VERSION = "delta", 1


class TableChanges(NamedTuple):
    rows: Tensor
    """int64 `[N]`."""
    packed: Tensor
    """uint8 `[N, bytes]`."""
    ids: Tensor
    """For a dynamic table, int64 `[N]`: the id that now owns each row, or -1. For another it is empty."""
    removed: Tensor
    """int64 ids that have left a dynamic table. A served copy needs only `ids`."""


class ModuleChanges(NamedTuple):
    origin: int
    formats: dict[str, str]
    tables: dict[str, TableChanges]
    """Those that have changed."""


def _key(part: str, path: str, name: str) -> str:
    return f"{part}:{path}.{name}" if path else f"{part}:{name}"


@dataclass(frozen=True, repr=False, eq=False)
class Delta:
    """What `RowTracker.publish` returns. `served.apply(delta)` brings a copy from `opspack.quantize` up to date.

    That raises a `ValueError`, and changes nothing, for a gap, a repeat, other formats or another model's delta.

    Attributes:
        since: it has every change after this sequence number.
        sequence: its own number.
        modules: the changes of each embedding module, by its path in the tracked model.
        dense: the model's other parameters and buffers, if they were asked for.
    """

    since: int
    sequence: int
    modules: dict[str, ModuleChanges]
    dense: dict[str, Tensor]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors file with a checksum. It appears whole or not at all."""
        tensors, modules = {f"dense:{name}": value for name, value in self.dense.items()}, {}
        for where, module in self.modules.items():
            modules[where] = {"origin": module.origin, "formats": module.formats}
            for name, changes in module.tables.items():
                tensors |= {_key(part, where, name): value for part, value in changes._asdict().items()}
        contents = {"since": self.since, "sequence": self.sequence, "modules": modules}
        tensor_files.save(path, _KIND, _VERSION, contents, tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Delta":
        """Reads a file that `save` wrote. One that is cut short or damaged is a `ValueError`."""
        contents, tensors = tensor_files.load(path, _KIND, _VERSION)
        modules = {}
        for where, module in contents["modules"].items():
            tables = {
                name: TableChanges(*(tensors[_key(part, where, name)] for part in TableChanges._fields))
                for name in module["formats"]
                if _key("rows", where, name) in tensors
            }
            modules[where] = ModuleChanges(module["origin"], module["formats"], tables)
        dense = {name.removeprefix("dense:"): value for name, value in tensors.items() if name.startswith("dense:")}
        return cls(contents["since"], contents["sequence"], modules, dense)

    def __repr__(self) -> str:
        rows = sum(len(changes.rows) for module in self.modules.values() for changes in module.tables.values())
        return f"Delta(since={self.since}, sequence={self.sequence}, {rows} rows, {len(self.dense)} dense tensors)"

    def __call__(self, served: nn.Module) -> None:
        """`Module.apply` calls this for each submodule, and last for the model. Only that call does anything."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is nn.Module.apply.__code__)
        if sum(frame.f_locals["fn"] is self for frame in frames) > 1:
            return
        found = conversion.find(served, QuantizedTableBatchedEmbedding)
        origins = {stamps.read(module.weight).origin: path for path, module in found.items()}
        if sum(module.sequence is not None for module in found.values()) > len(origins.keys() - {0}):
            raise ValueError("the model holds several copies of one embedding module; apply the delta to each")
        paths = {path: _find_copy(self.sequence, origins, changes) for path, changes in self.modules.items()}
        for path, changes in self.modules.items():
            self._check(found[paths[path]], changes)
        copies = self._pair_dense(served, *next(iter(paths.items())))
        writes = [
            (found[paths[path]], name, [part.to(found[paths[path]].weight.device) for part in own[:3]])
            for path, changes in self.modules.items()
            for name, own in changes.tables.items()
        ]
        with interrupts.Deferred(), faults.postponed():
            for module, name, (rows, packed, ids) in writes:
                module.update_packed_rows(name, rows, packed, ids if len(ids) else None)
            for target, value in copies:
                with torch.inference_mode(target.is_inference()), torch.no_grad():
                    target.copy_(value)
            for path, changes in self.modules.items():  # Last, so that a delta that fails half-way can be repeated.
                stamps.write(found[paths[path]].weight, stamps.Stamp(changes.origin, self.sequence))

    def _check(self, module: QuantizedTableBatchedEmbedding, changes: ModuleChanges) -> None:
        at, subject = stamps.read(module.weight).sequence, f"delta {self.sequence}"
        if at >= self.sequence:
            raise ValueError(f"{subject} is a repeat: the model is at {at}; skip it")
        if at < self.since:
            raise ValueError(
                f"{subject} follows {self.since}, but the model is at {at}; "
                "apply those in between first, or serve a new copy"
            )
        for name, format in module.formats.items():
            if changes.formats.get(name) != format:
                raise ValueError(
                    f"{subject} has {changes.formats.get(name)} rows for table {name!r}, which is {format}; "
                    "publish the formats that are served"
                )
        for name, (rows, packed, ids, _) in changes.tables.items():
            number = module._number(name)
            limit, size = module.tables[number].rows, module._layout.row_bytes[number]
            if packed.shape != (len(rows), size) or bool(((rows < 0) | (rows >= limit)).any()):
                raise ValueError(f"{subject} has rows that do not fit table {name!r}; apply it as it was published")
            dynamic.check_update(module.weight, module._layout, number, rows, ids if len(ids) else None)

    def _pair_dense(self, served: nn.Module, tracked_path: str, served_path: str) -> list[tuple[Tensor, Tensor]]:
        """The served model may hold the copy of the tracked one. The paths of an embedding module show where."""
        prefix = served_path.removesuffix(tracked_path)
        targets, pairs = conversion.dense_entries(served) if self.dense else {}, []
        for name, value in self.dense.items():
            target = targets.get(prefix + name) if f".{served_path}".endswith(f".{tracked_path}") else None
            floats = target is not None and target.is_floating_point() and value.is_floating_point()
            if target is None or target.shape != value.shape or not (floats or target.dtype == value.dtype):
                raise ValueError(
                    f"delta {self.sequence} has the dense weight {name!r}, which the model lacks, or has in another "
                    "shape or dtype; serve the whole model, or publish with dense=False"
                )
            pairs.append((target, value))
        return pairs


def _find_copy(sequence: int, origins: dict[int, str], changes: ModuleChanges) -> str:
    if changes.origin in origins:
        return origins[changes.origin]
    if origins.keys() <= {0}:
        raise ValueError("the model follows no tracker; make the RowTracker first, and then call opspack.quantize")
    raise ValueError(f"delta {sequence} is from another model, or another run of training; serve a new copy of that")
