"""torch's compile caches outlive an upgrade of opspack, and must not serve what the old one traced."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from opspack.runtime import sources

ROOT = Path(__file__).parents[2]
PROGRAM = """
import os, sys, torch, opspack
assert opspack.__file__.startswith(os.getcwd()) and "torch._dynamo" not in sys.modules
torch.compiler.config.cache_key_tag = "mine"
values = torch.ones(3, 2, requires_grad=True)
torch.compile(opspack.jagged_reduce, fullgraph=True)(values, torch.tensor([0, 1, 3])).backward(torch.ones(2, 2))
print(values.grad.sum().item(), torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.fixture
def site(tmp_path):
    for folder in "opspack", "meta", "csrc":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


def test_a_changed_backward_is_compiled_anew(site):
    def run():
        caches = {"TORCHINDUCTOR_CACHE_DIR": str(site / "inductor"), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
        environment = {**os.environ, **caches, "PYTHONPATH": str(site)}
        result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=site, env=environment, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        return result.stdout.decode().split()

    assert run() == ["6.0", "0"]
    assert run() == ["6.0", "1"]
    file = site / "opspack/jagged/reductions.py"
    file.write_text(file.read_text().replace("ctx.rows, weights, ctx.heads, ctx.mean", "ctx.rows, weights, 1, True"))
    assert run() == ["4.0", "0"]


def test_the_fingerprint_covers_every_folder(site, monkeypatch):
    here = sources.fingerprint.__wrapped__()
    monkeypatch.setattr(sources, "_PACKAGE", site / "opspack")
    monkeypatch.setattr(sources, "CSRC", site / "csrc")
    seen = [sources.fingerprint.__wrapped__()]
    assert seen == [here]
    for path in "opspack/sparse/kernels/keys.py", "opspack/compat/schemas.txt", "meta/tbe.py", "csrc/tbe/lanes.cuh":
        (site / path).write_text((site / path).read_text() + "\n")
        seen.append(sources.fingerprint.__wrapped__())
    assert len(set(seen)) == 5


def test_the_tag_keeps_the_users_own_and_holds_on_every_thread():
    config = torch.compiler.config
    before = config.cache_key_tag
    with config.patch(cache_key_tag="mine"):
        assert config.cache_key_tag == f"mine+opspack-{sources.fingerprint()}"
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: config.cache_key_tag).result() == config.cache_key_tag == before
