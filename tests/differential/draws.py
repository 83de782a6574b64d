"""Seeded random arguments, well formed or not."""

import math
import random

import torch

DRAWS_PER_STYLE = 200
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32]
_EXTREMES = [2**31 - 1, -(2**31), 2**31, 2**32, 2**40, 2**62, 2**63 - 1, -(2**63)]


class Draw(random.Random):
    """The choices of one seed. No tensor has many more than `budget` elements.

    What selects a kernel's macros is an `option`, which `DRAWS_PER_STYLE` seeds in a row share, across all ops. So a
    kernel is compiled once for many draws. The first style takes the first of every choice.
    """

    def __new__(cls, *arguments):
        return super().__new__(cls)  # In Python 3.10 it would take the arguments for a seed.

    def __init__(self, name, seed, budget, widths_select_kernels):
        super().__init__(f"{name} {seed}")
        torch.manual_seed(self.getrandbits(63))
        self.style, self.budget, self.widths_select_kernels = seed // DRAWS_PER_STYLE, budget, widths_select_kernels
        self.malformed = seed % 5 in (1, 3)
        self.index_dtype, self.offset_dtype = self.option("index", INTEGERS), self.option("offset", INTEGERS)

    def option(self, name, choices):
        return random.Random(f"{name} {self.style}").choice(choices) if self.style else choices[0]

    def chance(self, probability=0.5):
        return self.random() < probability

    def size(self, most, least=0):
        """Often the least, or beside a power of two, where tiles end."""
        kind = self.random()
        if kind < 0.1:
            size = least + self.randrange(2)
        elif kind < 0.3:
            size = 2 ** self.randint(0, max(most, 1).bit_length() - 1) + self.randint(-1, 1)
        else:
            size = self.randint(0, most) if kind < 0.5 else int((most + 1) ** self.random())
        return max(min(size, most), least)

    def width(self, most=600, unit=None):
        """CUDA kernels are built for the power of two that divides a row, so there the style fixes it."""
        if not self.widths_select_kernels:
            return self.size(most, 1)
        unit = unit or self.option("unit", [8, 1, 1, 2, 4])
        return unit * (self.size(most // unit) | 1)

    def split(self, total, parts):
        """`parts` lengths that add up to `total` unless there are none: even, uneven, mostly empty, or all in one."""
        if not parts or not total:
            return torch.zeros(parts, dtype=torch.int64)
        if self.chance(0.15):
            return (torch.arange(parts + 1) * total // parts).diff()
        shares = torch.rand(parts, dtype=torch.float64) ** self.choice([0, 1, 8, 200])
        ends = shares.cumsum(0) / shares.sum().clamp(min=1e-300)
        return torch.bincount(torch.searchsorted(ends[:-1], torch.rand(total, dtype=torch.float64)), minlength=parts)

    def ids(self, limit, count):
        """Below `limit`: uniform, skewed, or all the same."""
        ids = (torch.rand(count, dtype=torch.float64) ** self.choice([1, 1, 6, 1e9]) * limit).long()
        return ((ids + self.randrange(max(limit, 1))) % max(limit, 1)).to(self.index_dtype)

    def hint(self, rows):
        """The size of a result: none, exact, too large, or in a malformed draw too small."""
        too_small = self.malformed and self.chance(0.15)
        return self.size(max(rows - 1, 0)) if too_small else self.choice([None, rows, rows, rows + self.size(300)])

    def spoil(self, *tensors, edges=()):
        """In a malformed draw, damages one of the integer `tensors` in place. `edges` are the least that are bad."""
        tensors = [tensor.view(-1) for tensor in tensors if tensor is not None and tensor.numel()]
        if not self.malformed or not tensors:
            return
        ints, kind = self.choice(tensors), self.random()
        limits, count = torch.iinfo(ints.dtype), len(ints)
        if kind < 0.1:
            ints.copy_(ints[torch.randperm(count)])
        elif kind < 0.2 and count >= 4:  # The sum wraps around to what it was.
            ints[self.sample(range(count), 4)] += limits.max // 2 + 1
        else:
            for _ in range(self.choice([1, 1, 1, 2, 20])):
                at = self.choice([0, count - 1, self.randrange(count), self.randrange(count)])
                old, top = int(ints[at]), int(ints.max())
                near = [-1, -2, -old, old - 1, old + 1, top + 1, top + self.size(5000), *edges, *edges]
                value = self.choice(near if self.chance(0.6) else [*_EXTREMES, old + 2**32, old - 2**32])
                ints[at] = max(min(value, limits.max), limits.min)


def quarters(*shape, dtype=torch.float32, positive=False):
    """Small multiples of 1/4. Their sums and products are exact in fp32, in any order, so results must be equal."""
    return (torch.randint(1 if positive else -8, 9, (math.prod(shape),)) / 4).view(shape).to(dtype)
