"""Makes `opspack.meta` importable from a checkout, where `meta` lies beside the package. A wheel has it inside."""

import importlib.util
import sys
from pathlib import Path


def load_meta() -> None:
    package = Path(__file__).resolve().parent
    if (package / "meta").is_dir():
        return
    spec = importlib.util.spec_from_file_location("opspack.meta", package.parent / "meta" / "__init__.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.modules["opspack"].__dict__["meta"] = module
    spec.loader.exec_module(module)


load_meta()
