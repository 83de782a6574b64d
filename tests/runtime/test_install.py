"""The wheel, away from the checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import os, runpy, torch, opspack
assert opspack.__file__.startswith(os.environ["PYTHONPATH"]), opspack.__file__
assert not torch.cuda.is_initialized() and not os.path.exists(os.environ["OPSPACK_CACHE_DIR"])
module = opspack.TableBatchedEmbedding([opspack.Table("a", 3, 4)])
assert torch.equal(module(torch.tensor([2]), torch.tensor([0, 1]))[0], module.table("a")[2])
runpy.run_module("opspack", run_name="__main__")
"""


def test_wheel_is_pure_and_runs(tmp_path):
    builders = pytest.importorskip("hatchling.builders.wheel")
    (wheel,) = builders.WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"opspack"}
    assert (tmp_path / "site/opspack/py.typed").exists()
    sources = {path.relative_to(ROOT) for path in (ROOT / "csrc").rglob("*.*")}
    assert all((tmp_path / "site/opspack" / source).exists() for source in sources)

    environment = {**os.environ, "PYTHONPATH": str(tmp_path / "site"), "OPSPACK_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "C++ kernels for" in result.stdout and f"{tmp_path / 'cache'} (3 kernels" in result.stdout
