"""The grids of the CUDA kernels that read rows, for float and quantized tables alike."""

from typing import NamedTuple

import torch
from torch import Tensor

from opspack.runtime import cuda
from opspack.runtime.fields import Fields
from opspack.runtime.integers import ceil_div, maximum, minimum, scaled
from opspack.runtime.sources import Define, constants

_C = constants("tbe/partition.cuh")
_MOST_UNPLANNED = 2**17  # Features times blocks. Beyond it, a launch that cuts the work once is the quicker.
_UNPOOLED_ROWS, _UNPOOLED_ELEMENTS = 4, 8192  # The most that a lane group copies.


class Grid(NamedTuple):
    blocks: int
    split: int  # How finely the work is cut; each kernel says what it counts.
    planned_features: int = 0  # Unless 0, a kernel of its own first finds the blocks of these features.


class Pooling(NamedTuple):
    """What the grid of `csrc/tbe/partition.cuh` depends on, beside the batch."""

    features: int
    slices: int  # Of all features together.
    lanes: float  # That a lookup or a bag takes, on average.
    resident: int  # Blocks on a multiprocessor.
    steps: int  # For a lane group. More of them spread a block's set-up; fewer keep fewer tables in use at a time.


def pooled(device: torch.device, pooling: Pooling, count: int, batch: int) -> Grid:
    """A lane group gets about `steps` lookups and bags, or as few as 4 until the GPU is full.

    With the block that each slice adds, the blocks make whole waves: a last wave of a few takes as long as a full one.
    """
    features, slices, lanes, resident, steps = pooling
    items, wave = count + batch * features, resident * cuda.multiprocessors(device)
    wanted = scaled(items, (lanes + _C.kIdLanes) / (_C.kThreads * steps))
    waves = maximum((wanted + slices + wave // 2) // wave, ceil_div(2 * slices, wave))
    split = maximum(1, minimum(scaled(items, lanes / (_C.kThreads * 4)), waves * wave - slices))
    blocks = split + slices if batch else 0
    return Grid(blocks, split, features if features > 2 * _C.kWarp and features * blocks > _MOST_UNPLANNED else 0)


def unpooled(device: torch.device, count: int, bags: int, width: int, lanes: int) -> Grid:
    """For `csrc/tbe/unpooled.cuh`. A group of `lanes` takes fewer rows if they are wide or too few to fill the GPU."""
    multiprocessors = cuda.multiprocessors(device)
    most = min(_UNPOOLED_ROWS, _UNPOOLED_ELEMENTS // width)
    rows = maximum(1, minimum(most, count * lanes // (16 * _C.kWarp * multiprocessors)))
    checking = minimum(ceil_div(bags, _C.kThreads), multiprocessors)
    return Grid(maximum(ceil_div(ceil_div(count, rows) * lanes, _C.kThreads), checking), rows)


def launch(weight: Tensor, path: str, name: str, grid: Grid, fields: Fields, /, **macros: Define) -> None:
    """Queues a kernel, after `<name>_plan` if the grid needs that."""
    first_blocks = weight.new_empty(grid.planned_features + 1, dtype=torch.int32) if grid.planned_features else None
    fields = {**fields, "split": grid.split, "first_blocks": first_blocks}
    if first_blocks is not None:
        cuda.kernel(weight.device, path, f"{name}_plan", fields, **macros)(1, _C.kPlanThreads)
    cuda.kernel(weight.device, path, name, fields, **macros)(grid.blocks, _C.kThreads)
