import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opspack import compat

ROOT = Path(__file__).resolve().parents[2]

needs_torchrec = pytest.mark.skipif(
    importlib.util.find_spec("torchrec") is None, reason="needs TorchRec; run tests/compat/install.sh"
)


@pytest.fixture(autouse=True)
def _installed():
    if getattr(sys.modules.get("fbgemm_gpu"), "__variant__", "opspack") != "opspack":
        pytest.skip("another test has imported FBGEMM itself")
    compat.install()


def python(*arguments, path=(), **variables):
    """Runs Python on this checkout, with the folders in `path` importable, and returns the finished process."""
    folders = [*map(str, path), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(folders), "OMP_NUM_THREADS": "1", **variables}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
