"""Puts FBGEMM's modules in `sys.modules` and its ops in `torch.ops.fbgemm`."""

import sys
import threading
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import torch

SHIM = str(Path(__file__).resolve().with_name("shim"))
"""A folder whose `fbgemm_gpu` module calls `install`."""

_ROOT = "fbgemm_gpu"
_lock = threading.Lock()
_libraries: list[torch.library.Library] = []  # Ops last as long as their library.


def install() -> None:
    """Makes `import fbgemm_gpu` and `torch.ops.fbgemm` use opspack, in this process and those that it spawns.

    Call it before importing TorchRec or FBGEMM. An FBGEMM on disk is never loaded. Later calls do nothing.
    """
    from opspack.compat import errors, names, ops

    with _lock:
        if _libraries:
            return
        _refuse_real_fbgemm()
        _libraries.append(ops.register())
        errors.cover_faults()
        for leftover in [name for name in sys.modules if name.startswith(f"{_ROOT}.")]:  # Of a failed import.
            del sys.modules[leftover]
        for path, contents in names.MODULES.items():
            module = module_from_spec(ModuleSpec(f"{_ROOT}.{path}".rstrip("."), None, is_package=True))
            vars(module).update(contents)
            sys.modules[module.__name__] = module
            if path:
                parent, _, name = module.__name__.rpartition(".")
                setattr(sys.modules[parent], name, module)
        if SHIM not in sys.path:
            sys.path.insert(0, SHIM)


def _refuse_real_fbgemm() -> None:
    if (real := sys.modules.get(_ROOT)) is not None:
        found = f"FBGEMM is already imported, from {getattr(real, '__file__', None)}"
    elif hasattr(torch.ops.fbgemm, "asynchronous_complete_cumsum"):
        found = "FBGEMM's libraries are already loaded"
    else:
        return
    raise RuntimeError(
        f"{found}, and its ops cannot be replaced; call opspack.compat.install() before importing fbgemm_gpu or "
        "torchrec, or start the program with `python -m opspack.compat script.py`"
    )
