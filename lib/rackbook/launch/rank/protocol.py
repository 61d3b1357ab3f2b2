"""What a notebook and its ranks say to each other: a task one way, and events the other."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BOOT = Path(__file__).with_name("boot.py")  # the script that takes a task
HEARTBEAT_S = 2
START_UP_S = 900  # pulling an image, and hundreds of ranks importing torch from a shared disk

# srun mixes the ranks' lines where one is longer than 1,024 bytes, so events go in pieces.
_PIECE = 900
_LINE = re.compile(r"@rackbook (\d+) ([+.])(.*)")


@dataclass(frozen=True, kw_only=True)
class Task:
    """One launch of a worker. It travels as an argument, since shared file systems lag."""

    worker: str  # `module:function`, or the name of a function in `source`
    folder: str  # the notebook's folder
    source: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    table: str = "samples"
    device: str = "cpu"
    launch: int = 0
    seed: int = 0
    timeout: float = 120
    ranks_per_node: int = 1
    ranks: int | None = None  # how many the launcher started
    env: dict[str, str] = field(default_factory=dict)

    def samples_of(self, samples: Path, rank: int) -> Path:
        return samples / self.table / f"{self.launch}-{rank}.jsonl"


def encode(rank: int, event: dict[str, Any]) -> list[bytes]:
    text = json.dumps(event)
    *first, last = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
    pieces = [*(f"+{piece}" for piece in first), f".{last}"]
    return [f"@rackbook {rank} {piece}\n".encode() for piece in pieces]


class Decoder:
    """Puts events together again from the lines of many ranks."""

    def __init__(self) -> None:
        self._pieces: defaultdict[int, str] = defaultdict(str)

    def feed(self, line: str) -> tuple[int, dict[str, Any]] | None:
        """The rank and its event, which is empty until whole. None for anyone else's line."""
        if not (match := _LINE.search(line)):
            return None
        rank = int(match[1])
        self._pieces[rank] += match[3]
        try:
            return rank, {} if match[2] == "+" else json.loads(self._pieces.pop(rank))
        except ValueError:
            return None
