"""Counting the wrong values in the result of a collective.

Every buffer repeats a short pattern of small integers. Each rank can therefore compute the data of
any other rank, and results are exact in every dtype and for any number of ranks.
"""

import math

import torch
from torch import Tensor

from rackbook.collectives.worker.calls import Call, Group
from rackbook.inputs.nccl_conventions import REDUCING

_PERIOD = 16_381  # a prime, so that misplaced data does not match by chance
_ROWS = 1_024  # periods compared at once, which limits the memory of a check
_CONTRIBUTORS = 4  # per element of a reduction: the sum of four values below 32 fits in int8
_POISON = 126  # never part of a correct result
_NEUTRAL = {"sum": 0, "avg": 0, "max": 0, "prod": 1, "min": 125}
_COMBINE = {"prod": torch.mul, "min": torch.minimum, "max": torch.maximum}


class Checker:
    def __init__(self, group: Group, reduction: str, seed: int, like: Tensor) -> None:
        self._group, self._reduction, self._like = group, reduction, like
        generator = torch.Generator().manual_seed(seed)
        self._random = torch.randint(1, 125, (_PERIOD,), generator=generator)
        reduced = self._term(0)
        for rank in range(1, group.size):
            reduced = _COMBINE.get(reduction, torch.add)(reduced, self._term(rank))
        self._reduced = (reduced.double() / group.size if reduction == "avg" else reduced).to(like)
        self._random_on_device = self._random.to(like)

    def count_wrong(self, collective: str, call: Call) -> int:
        """Repeat the call on known data, and count the wrong values that this rank received."""
        me, size = self._group.index, self._group.size
        call.receive.fill_(_POISON)  # overwrite the result of the timed calls
        _fill(
            call.send, self._term(me).to(self._like) if collective in REDUCING else self._data(me)
        )
        call.run()
        if me and collective in ("reduce", "gather"):
            return 0
        got = call.receive
        if collective in REDUCING:
            offset = me * len(got) if collective == "reduce_scatter" else 0
            # An average is rounded at each step.
            rtol = 8 * torch.finfo(got.dtype).eps if self._reduction == "avg" else 0
            return int(_differences(got, self._reduced.roll(-offset % _PERIOD), rtol))
        if collective in ("all_gather", "gather", "alltoall"):
            parts = dict(enumerate(got.chunk(size)))
        else:
            parts = {(me - 1) % size if collective == "sendrecv" else 0: got}
        return int(
            sum(
                _differences(part, self._data(rank, me * len(part) * _is_scattered(collective)))
                for rank, part in parts.items()
            )
        )

    def _data(self, rank: int, offset: int = 0) -> Tensor:
        """One period of the data that `rank` sends, starting at `offset`."""
        return self._random_on_device.roll(-(rank * 97 + offset) % _PERIOD)

    def _term(self, rank: int) -> Tensor:
        """One period of the input of `rank` to a reduction. Ranks take turns to contribute."""
        values = self._random.roll(rank * 97) % (3 if self._reduction == "prod" else 31) + 1
        turns = math.ceil(self._group.size / _CONTRIBUTORS)
        mine = (torch.arange(_PERIOD) + rank) % turns == 0
        return torch.where(mine, values, _NEUTRAL[self._reduction])


def _is_scattered(collective: str) -> bool:
    """Whether each rank gets its own part of a sender's buffer."""
    return collective in ("alltoall", "scatter")


def _periods(buffer: Tensor) -> list[Tensor]:
    """Split a buffer into views with one period per row."""
    whole = len(buffer) // _PERIOD * _PERIOD
    return [*buffer[:whole].view(-1, _PERIOD).split(_ROWS), buffer[whole:].unsqueeze(0)]


def _fill(buffer: Tensor, period: Tensor) -> None:
    for rows in _periods(buffer):
        rows.copy_(period[: rows.shape[1]])


def _differences(buffer: Tensor, period: Tensor, rtol: float = 0) -> Tensor:
    wrong = torch.zeros((), dtype=torch.int64, device=buffer.device)
    for rows in _periods(buffer):
        expected = period[: rows.shape[1]]
        right = torch.isclose(rows, expected, rtol=rtol, atol=0) if rtol else rows == expected
        wrong += right.numel() - torch.count_nonzero(right)
    return wrong
