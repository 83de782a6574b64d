"""`package`, and the files that it writes. `csrc/serving/package.h` reads them."""

import hashlib
import os
import secrets
import shutil
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.export.graph_signature import InputKind

from opspack.quantized import tensor_files
from opspack.runtime import private
from opspack.runtime.sources import CSRC, constants
from opspack.serving import deltas, machine, signatures
from opspack.serving.calls import Calls
from opspack.serving.graph import Graph
from opspack.tbe.dynamic.ops import follow_writes
from opspack.tbe.host import row_cache
from opspack.tbe.layout import Layout

_VERSION = constants("serving/package.h").kPackageVersion
_SOURCES = "opspack.h", "opspack_model.h", "server.cpp"
_MODEL = "model.pt2"
# Otherwise Inductor compiles the values of weights in, small ones always, and a delta would not reach them.
_KEEP_WEIGHTS = {
    "always_keep_tensor_constants": True,
    "joint_graph_constant_folding": False,
    "freezing": False,
    "aot_inductor.use_runtime_constant_folding": False,
    "aot_inductor.package_constants_in_so": True,
}


def package(
    program: torch.export.ExportedProgram,
    folder: str | os.PathLike[str],
    *,
    inductor_configs: Mapping[str, Any] | None = None,
) -> None:
    """Writes all that a C++ program needs, beside libtorch, to serve `program` on a machine like this one.

    That is AOTInductor's package, the tables, `libopspack.so` and its headers, and each plan and kernel that any sizes
    can reach. An op that cannot be packaged is a `NotImplementedError` that names it. The folder appears whole or not
    at all.

    Args:
        program: from `torch.export.export`, on the CPU or one GPU.
        folder: it must not exist yet, or be empty.
        inductor_configs: as for `aoti_compile_and_package`.
    """
    target = Path(os.path.realpath(folder))
    _check(program, target, inductor_configs or {})
    draft = target.with_name(f".{target.name[:48]}.{secrets.token_hex(6)}.tmp")
    draft.mkdir(parents=True)
    try:
        contents = Contents(program)
        options = {"aot_inductor.precompile_headers": False, **(inductor_configs or {}), **_KEEP_WEIGHTS}
        private.compile_ahead(contents.graph.module, program.example_inputs, str(draft / _MODEL), options)
        contents.write(draft)
        draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _check(program: Any, folder: Path, configs: Mapping[str, Any]) -> None:
    if sys.platform != "linux":
        raise NotImplementedError(f"packages are for Linux, but this is {sys.platform}; package on the serving system")
    if not isinstance(program, torch.export.ExportedProgram) or program.example_inputs is None:
        raise TypeError(
            f"program must be an ExportedProgram that has its example_inputs, got {type(program).__name__}; "
            "pass torch.export.export(model, example)"
        )
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"folder {str(folder)!r} is not empty, and a server may be using it; name a new one")
    for name, value in _KEEP_WEIGHTS.items():
        if configs.get(name, value) != value:
            raise ValueError(f"inductor_configs sets {name!r}, which would hide weights from deltas; leave it out")


def _inputs(program: torch.export.ExportedProgram) -> list[signatures.Wanted]:
    nodes, found = program.graph.find_nodes(op="placeholder"), []
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if spec.kind != InputKind.USER_INPUT or isinstance(example := node.meta["val"], int | float | str | None):
            continue
        if not isinstance(example, Tensor) or example.is_nested or not example.is_contiguous():
            raise ValueError(
                f"the input {node.name} is no plain contiguous tensor, so a server could not pass it; export with one"
            )
        found.append(signatures.Wanted.like(node.name, example))
    return found


class Contents:
    """All of a package but AOTInductor's part, which is compiled from `graph.module`."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        inputs, self._calls = _inputs(program), Calls()
        examples = private.pytree.tree_leaves([node.meta.get("val") for node in program.graph.nodes])
        target = machine.target(own.device for own in examples if isinstance(own, Tensor))
        self.graph = Graph(program, self._calls)
        row_cache.flush_all()
        for name, (op, spec) in self.graph.specs.items():
            if op == "opspack::dynamic_find":
                follow_writes(self.graph.tables[name], Layout.of(spec))
        self._manifest = {
            "id": self._calls.id,
            "target": target,
            "inputs": signatures.describe(inputs, program.range_constraints),
            "tables": {name: {"on_gpu": table.is_cuda} for name, table in self.graph.tables.items()},
            "modules": deltas.modules(program, self.graph, self._calls),
            "out_of_reach": deltas.out_of_reach(self.graph),
            "dense": deltas.dense_weights(program, self.graph),
            "calls": self._calls.described,
            "faults": self._calls.fault_messages(),
        }

    def write(self, folder: Path) -> None:
        """The checksums cover what is in `folder` already."""
        links, kernels = self._calls.links, []
        (folder / "kernels").mkdir()
        for image, name, on_gpu, shared_bytes in links.kernels:
            # The name follows the contents, since dlopen takes a path that it has seen for the same library.
            file = f"kernels/{hashlib.sha256(image).hexdigest()[:24]}.{'cubin' if on_gpu else 'so'}"
            (folder / file).write_bytes(image)
            kernels.append({"file": file, "name": name, "on_gpu": on_gpu, "shared_bytes": shared_bytes})
        shutil.copyfile(machine.library_file(), folder / machine.LIBRARY)
        files = {str(path.relative_to(folder)): _checksum(path) for path in sorted(folder.rglob("*")) if path.is_file()}
        for name in _SOURCES:
            shutil.copyfile(CSRC / "serving" / name, folder / name)

        descriptors = {str(number): own for own, number in links.descriptors.items()}
        manifest = self._manifest | {
            "files": files,
            "kernels": kernels,
            "descriptors": {name: {"on_gpu": device.type == "cuda"} for name, (device, _) in descriptors.items()},
        }
        tensors = {name: _as_tensor(data) for name, (_, data) in descriptors.items()}
        tensor_files.save(
            folder / "tables.safetensors", "set of tables", _VERSION, {"id": self._calls.id}, self.graph.tables
        )
        tensor_files.save(folder / "plans.safetensors", "package", _VERSION, manifest, tensors)


def _as_tensor(data: bytes) -> Tensor:
    """With the margin that `descriptors.py` leaves on the host."""
    return torch.frombuffer(bytearray(data + bytes(16)), dtype=torch.uint8)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
