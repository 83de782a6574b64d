"""Fast operators for recommendation models, native to `torch.compile`."""

from opspack import _checkout  # noqa: F401  (first: it makes opspack.meta importable)

# isort: split
from opspack.runtime.faults import check

__version__ = "0.1.0"

__all__ = [
    "check",
]
