"""Where an output is wrong: its worst elements, a map, and the places in words."""

import math

import numpy
import torch

from ..spec.trace import ERROR_CEILING, WrongElement
from .compare import Piece, pieces
from .elements import shape_of, unravel
from .tolerance import Allowance

MAP_ROWS, MAP_COLUMNS = 12, 40

_WORST, _KEPT = 5, 2048
_DENSE = 0.5


class Survey:
    def __init__(self, got: torch.Tensor, expected: torch.Tensor, allowance: Allowance) -> None:
        self.shape, place = shape_of(expected), expected.device
        self.count, self.wrong, self.first, self.last = math.prod(self.shape), 0, 0, 0
        self._width = self.shape[-1] if self.shape else 1
        self._map_shape = min(self.count // self._width, MAP_ROWS), min(self._width, MAP_COLUMNS)
        self._map = torch.zeros(math.prod(self._map_shape), dtype=torch.float32, device=place)
        self._hit = [torch.zeros(size, dtype=torch.bool, device=place) for size in self.shape]
        self._sides: set[int] = set()
        self._worst: list[tuple[float, float, int, float, float]] = []
        self._kept = [torch.zeros(0, dtype=torch.int64, device=place)]
        for piece in pieces(got, expected, allowance):
            self._add(piece)

    @property
    def worst(self) -> list[WrongElement]:
        return [
            WrongElement(index=[int(i) for i in numpy.unravel_index(-at, self.shape)], got=got, wanted=wanted)
            for _, _, at, got, wanted in self._worst
        ]

    @property
    def error_map(self) -> list[list[float]]:
        return [[float(f"{value:.3g}") for value in row] for row in self._map.view(self._map_shape).tolist()]

    @property
    def some_positions(self) -> torch.Tensor:
        """Of wrong elements, from all over the output."""
        return _thinned(torch.cat(self._kept))

    def places(self) -> str:
        """Such as "the last 3 elements" or "column 256". Empty if they are scattered, or everywhere."""
        if self.wrong < 2 or self.wrong == self.count:
            return ""
        is_square = len(self.shape) > 1 and self.shape[-2] == self._width > 4
        if (
            is_square
            and len(self._sides) == 1
            and self.wrong >= 0.3 * self.count / (self._width if 0 in self._sides else 1)
        ):
            return "elements " + {1: "above", 0: "on", -1: "below"}[next(iter(self._sides))] + " the diagonal"
        hits = [hit.nonzero()[:, 0] for hit in self._hit]
        words = {at: _describe(hit, self.shape[at], self._noun(at)) for at, hit in enumerate(hits)}
        # Some of a wrong row's elements are right by chance.
        narrow = [at for at, hit in enumerate(hits) if len(hit) < 0.9 * self.shape[at]]
        is_run = self.wrong >= 0.9 * (self.last - self.first + 1) < 0.8 * self.count
        is_box = self.wrong >= (0.9 if is_run or self.wrong < 8 else _DENSE) * math.prod(map(len, hits))
        if narrow and is_box and all(words[at] for at in narrow):
            return " of ".join(words[at] for at in reversed(narrow))
        if is_run:
            return _describe_range(self.first, self.last, self.count, "element")
        if telling := [at for at in narrow if words[at] and self.wrong >= 8 * len(hits[at])]:
            return "parts of " + words[min(telling, key=lambda at: len(hits[at]) / self.shape[at])]
        return ""

    def _noun(self, dimension: int) -> str:
        if len(self.shape) == 1:
            return "element"
        return {1: "column", 2: "row"}.get(len(self.shape) - dimension, f"dimension {dimension}'s slice")

    def _add(self, piece: Piece) -> None:
        positions = torch.arange(piece.offset, piece.offset + len(piece.excess), device=piece.excess.device)
        (rows, columns), height = self._map_shape, self.count // self._width
        cells = positions // self._width * rows // height * columns + positions % self._width * columns // self._width
        self._map.scatter_reduce_(0, cells, piece.excess.clamp(max=ERROR_CEILING).float(), "amax")
        is_wrong = piece.excess > 1
        if not len(wrong := positions[is_wrong]):
            return
        self.first, self.last = self.first if self.wrong else int(wrong[0]), int(wrong[-1])
        self.wrong += len(wrong)
        self._kept.append(_thinned(wrong))
        index = unravel(wrong, self.shape)
        for hit, along in zip(self._hit, index, strict=True):
            hit[along] = True
        if len(index) > 1:
            self._sides.update((index[-1] - index[-2]).sign().unique().tolist())
        # Where nothing is allowed every excess is infinite, and the error itself must rank them.
        is_unbounded = bool(piece.excess.isinf().any())
        ranks = piece.excess if not is_unbounded else piece.error.where(piece.error > 0, math.inf).where(is_wrong, -1)
        for at in ranks.topk(min(_WORST, len(wrong))).indices.tolist():
            excess, error = float(piece.excess[at]), float(piece.error[at])
            self._worst.append((excess, error, -piece.offset - at, piece.got[at].item(), piece.expected[at].item()))
        self._worst = sorted(self._worst, key=lambda each: each[:3], reverse=True)[:_WORST]


def _thinned(positions: torch.Tensor) -> torch.Tensor:
    return positions[:: max(len(positions) // _KEPT, 1)].clone()


def _describe(indices: torch.Tensor, size: int, noun: str) -> str:
    count, first, last = len(indices), int(indices[0]), int(indices[-1])
    if count >= 0.9 * (last - first + 1):
        return _describe_range(first, last, size, noun) if last - first + 1 < size else ""
    if count <= 4:
        *some, final = indices.tolist()
        return f"{noun}s {', '.join(map(str, some))} and {final}"
    for period in (2**power for power in range(1, 13) if 2 ** (power + 1) <= size):
        residues = (indices % period).unique()
        low, high = int(residues[0]), int(residues[-1])
        if len(residues) == high - low + 1 < period and count >= 0.9 * len(residues) * (size // period):
            return f"{noun}s whose index % {period} is {low}" + (f" to {high}" if high > low else "")
    return ""


def _describe_range(first: int, last: int, size: int, noun: str) -> str:
    if first == last:
        return f"{noun} {first}" + " (the last)" * (last == size - 1)
    if last == size - 1:
        return f"the last {last - first + 1:,} {noun}s" + f" (from {first})" * (noun != "element")
    return f"the first {last + 1:,} {noun}s" if first == 0 else f"{noun}s {first} to {last}"
