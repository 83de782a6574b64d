"""`Jagged`."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import private


class Jagged(NamedTuple):
    """Segments of different lengths: segment `b` is `values[offsets[b] : offsets[b + 1]]`.

    `offsets` has a last entry, and values beyond it belong to no segment. `weights` has a factor for each value.
    """

    values: Tensor
    offsets: Tensor
    weights: Tensor | None = None


# So that an exported program, which keeps its example inputs, can be saved and loaded.
private.register_named_tuple(Jagged, serialized_type_name="opspack.Jagged")
torch.serialization.add_safe_globals([Jagged])
