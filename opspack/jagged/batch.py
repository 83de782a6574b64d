"""`Jagged`."""

from typing import NamedTuple

from torch import Tensor


class Jagged(NamedTuple):
    """Segments of different lengths: segment `b` is `values[offsets[b] : offsets[b + 1]]`.

    `offsets` has a last entry, and values beyond it belong to no segment. `weights` has a factor for each value.
    """

    values: Tensor
    offsets: Tensor
    weights: Tensor | None = None
