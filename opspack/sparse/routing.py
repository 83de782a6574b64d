"""Which columns a regrouping moves where, and the string that carries this into the op."""

import functools
import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

MAX_WIDTH = 2**27
"""Columns in a tensor. Kernels count a row's bytes in 31 bits."""


class Piece(NamedTuple):
    """`width` columns of an input, from `column` on. An input of -1 stands for zeros."""

    input: int
    column: int
    width: int


Layer = tuple[Piece, ...]
"""Pieces that fill an output's row from left to right."""


def spell(input_widths: Sequence[int], outputs: Sequence[Sequence[tuple[int, int, int]]]) -> str:
    """The routing as one string, which costs the dispatcher one argument and which graphs keep as a constant."""
    lists = [input_widths, *[[number for piece in pieces for number in piece] for pieces in outputs]]
    return ";".join([" ".join([str(operator.index(number)) for number in numbers]) for numbers in lists])


class Routing(NamedTuple):
    """An output is the sum of its layers. Only the transpose of a routing that repeats columns has more than one."""

    input_widths: tuple[int, ...]
    output_widths: tuple[int, ...]
    layers: tuple[tuple[Layer, ...], ...]

    @staticmethod
    @functools.cache
    def of(spelled: str, transposed: bool) -> "Routing":
        if transposed:
            return Routing.of(spelled, False)._transpose()
        widths, *lists = (tuple(map(int, numbers.split())) for numbers in spelled.split(";"))
        outputs = [tuple(map(Piece, numbers[::3], numbers[1::3], numbers[2::3])) for numbers in lists]
        for piece in (piece for pieces in outputs for piece in pieces):
            if not 0 <= piece.input < len(widths) or not 0 <= piece.column <= sum(piece[1:]) <= widths[piece.input]:
                raise ValueError(f"{piece} does not lie within inputs of widths {list(widths)}; correct the lengths")
        output_widths = tuple(sum(piece.width for piece in pieces) for pieces in outputs)
        if (widest := max(widths + output_widths, default=0)) > MAX_WIDTH:
            raise ValueError(f"a tensor has {widest:,} columns, over {MAX_WIDTH:,}; regroup it in parts")
        return Routing(widths, output_widths, tuple((pieces,) for pieces in outputs))

    def _transpose(self) -> "Routing":
        uses: list[list[tuple[int, Piece]]] = [[] for _ in self.input_widths]
        for output, (pieces,) in enumerate(self.layers):
            for piece, column in zip(pieces, accumulate((p.width for p in pieces), initial=0), strict=False):
                uses[piece.input].append((piece.column, Piece(output, column, piece.width)))
        return Routing(self.output_widths, self.input_widths, tuple(map(_stack, uses, self.input_widths)))


def _stack(placed: list[tuple[int, Piece]], width: int) -> tuple[Layer, ...]:
    """Puts each piece at its column in the first layer that has room there."""
    layers: list[list[Piece]] = [[]]
    ends = [0]
    for column, piece in sorted(placed):
        level = next((level for level, end in enumerate(ends) if end <= column), len(ends))
        if level == len(ends):
            layers.append([])
            ends.append(0)
        layers[level] += [Piece(-1, 0, column - ends[level]), piece]
        ends[level] = column + piece.width
    filled = ([*layer, Piece(-1, 0, width - end)] for layer, end in zip(layers, ends, strict=True))
    return tuple(tuple(piece for piece in layer if piece.width) for layer in filled)
