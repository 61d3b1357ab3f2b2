"""The transfers with which two processes measure the link between them."""

import os
from collections.abc import Callable
from datetime import timedelta
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from rackbook.errors import Error
from rackbook.launch.rank.timing import time_calls
from rackbook.node_pairs.spec import Survey

CORRUPT_DATA = "the received data is corrupt"

_DEFAULT_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
_MIN_TOTAL_US = 200_000  # on a fast link, iterations are added until their total time reaches this
_PINGS = 20


class Transfer:
    """One end of a two-rank communicator. `step` names the next step and restarts the timeout."""

    def __init__(
        self, name: str, side: int, device: torch.device, step: Callable[[str], None]
    ) -> None:
        self._side, self._device, self._step = side, device, step
        step("connecting")
        if cuda := device.type == "cuda":
            torch.cuda.set_device(device)
        no_timeout = timedelta(days=1)  # the parent process enforces the real timeout
        store = TCPStore(
            os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=no_timeout
        )
        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=PrefixStore(name, store),
            rank=side,
            world_size=2,
            device_id=device if cuda else None,
            timeout=no_timeout,
        )
        self._token = torch.zeros(1, dtype=torch.int32, device=device)
        self._time(0, self._token)

    def measure(self, survey: Survey) -> dict[str, Any]:
        """Measure the latency, and the bandwidth at which this end sends."""
        self._step("timing small messages")
        latency = median(self._time(0, self._token, _PINGS) for _ in range(3)) / 2
        size = survey.message_bytes or _DEFAULT_BYTES[self._device.type]
        data = torch.arange(size // 4, device=self._device).to(torch.int32)
        times = [self._stream(sender, data, survey.iterations) for sender in (0, 1)][self._side]
        low, middle, high = quantiles(times, method="inclusive")
        rate = data.nbytes / middle / 1e3
        return {"gb_s": rate, "latency_us": latency, "spread": (high - low) / middle}

    def _stream(self, sender: int, data: torch.Tensor, iterations: int) -> list[float]:
        """Time messages in one direction only, so that a fault in that direction is visible."""
        sending = sender == self._side
        buffer = data if sending else torch.zeros_like(data)
        times: list[float] = []
        while True:
            self._step("sending" if sending else "receiving")
            times.append(self._time(sender, buffer))
            more = len(times) <= iterations or sum(times[1:]) < _MIN_TOTAL_US
            self._pass(sender, self._token.fill_(more))  # the sender's clock decides
            if not self._token.item():
                break
        if not torch.equal(buffer, data):
            raise Error(CORRUPT_DATA)
        return times[1:]  # the first message includes connection setup

    def _time(self, sender: int, message: torch.Tensor, repeats: int = 1) -> float:
        """Time a message and its acknowledgement. A send alone may end once it is buffered."""

        def trip() -> None:
            self._pass(sender, message)
            self._pass(1 - sender, self._token)

        return time_calls([trip] * repeats, self._device).time_us

    def _pass(self, sender: int, message: torch.Tensor) -> None:
        (dist.send if sender == self._side else dist.recv)(message, 1 - self._side)
