"""What a serving process does: load a package or a checkpoint, with no compiler and a cache it cannot write to."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from torch.export import Dim

import opspack
from tests.quantized import plain
from tests.tbe import plain as tbe

SHAPES = [(50, 24, "int8"), (9, 7, "int4")]
ROWS = [50, 9]

# Each script fails on the warning that opspack has fallen back to its reference, or that it cannot use the cache.
START = """
import sys, warnings, torch, opspack
warnings.filterwarnings("error", "opspack")
"""
NO_NVRTC = """
def missing():
    raise opspack.runtime.sources.CompilerMissingError("NVRTC was left out of this image")
assert opspack.runtime.nvrtc._bindings
opspack.runtime.nvrtc._bindings = missing
"""
SERVE_PACKAGE = """
module, batches = torch.load("input.pt", weights_only=False)
served = torch._inductor.aoti_load_package("model.pt2")
outputs = [served(*batch) for batch in batches]
served.load_constants({"0.weight": module.weight}, check_full_update=False, user_managed=True)
module.update_rows("t1", torch.arange(9), torch.arange(63.0).view(9, 7) / 63)
torch.save([*outputs, served(*batches[-1])], "output.pt")
"""
SERVE_MODULE = """
module, batch = torch.load("input.pt", weights_only=False)
module.update_rows("t1", torch.arange(9), torch.arange(63.0).view(9, 7) / 63)
torch.save(module(*batch), "output.pt")
"""


def serve(script, folder, **environment):
    path = os.pathsep.join([str(Path(opspack.__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in environment.items()}}
    result = subprocess.run([sys.executable, "-c", START + script], cwd=folder, env=environment, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()[-3000:]
    return torch.load(folder / "output.pt")


def update(module):
    module.load_packed("t1", plain.pack(torch.arange(63.0).view(9, 7) / 63, "int4"))


class Sine(torch.nn.Sequential):
    def forward(self, indices, offsets):
        return self[0](indices, offsets).sin()


def test_aot_inductor_package_in_a_new_process(device, tmp_path):
    module = plain.build(SHAPES, device)
    model, batches = Sine(module), [tbe.draw(ROWS, *size, device) for size in ((4, 3), (1, 2), (19, 9))]
    shapes = {"indices": {0: Dim("lookups")}, "offsets": {0: 2 * Dim("batch") + 1}}
    program = torch.export.export(model, batches[0], dynamic_shapes=shapes)
    options = {"aot_inductor.precompile_headers": False}  # They pay off only over many packages.
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=options
    )
    torch.save((module, batches), tmp_path / "input.pt")
    expected = [model(*batch) for batch in batches]
    update(module)
    outputs = serve(SERVE_PACKAGE, tmp_path, TORCHINDUCTOR_VEC_ISA_OK=1)  # Or loading would try out the compiler.
    torch.testing.assert_close(outputs, [*expected, model(*batches[-1])])


def test_shipped_cache_needs_no_compiler(device, tmp_path):
    module, batch = plain.build(SHAPES, device), tbe.draw(ROWS, 4, 3, device)
    torch.save((module, batch), tmp_path / "input.pt")
    serve(SERVE_MODULE, tmp_path, OPSPACK_CACHE_DIR=tmp_path / "filled")
    (tmp_path / "output.pt").unlink()

    shipped = tmp_path / "shipped"
    shipped.mkdir()
    for entry in (tmp_path / "filled").glob("*.bin"):
        Path(shutil.copy(entry, shipped)).chmod(0o444)
    shipped.chmod(0o555)
    before = shipped.stat().st_mtime_ns, sorted(shipped.iterdir())  # Root could write whatever the mode.
    try:
        output = serve(NO_NVRTC + SERVE_MODULE, tmp_path, OPSPACK_CACHE_DIR=shipped, CXX="no-such-compiler")
    finally:
        shipped.chmod(0o755)
    assert (shipped.stat().st_mtime_ns, sorted(shipped.iterdir())) == before
    update(module)
    plain.check_lookup(module, *batch, run=lambda *_: output)
