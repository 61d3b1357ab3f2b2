"""A site's settings, typed once in `rackbook.toml`."""

import math
import os
import re
import shlex
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from rackbook.errors import UsageError
from rackbook.inputs import files
from rackbook.inputs.spec import FieldError, convert_fields, from_settings, kinds
from rackbook.inputs.units import parse_seconds
from rackbook.launch.job import Nodes, Variables
from rackbook.launch.kubernetes.settings import Settings, from_table
from rackbook.record.provenance import CHECKOUT
from rackbook.record.result import read_record

VARIABLE = "RACKBOOK_CONFIG"

_MOST_GPUS = 64


def _words(value: Any) -> tuple[str, ...]:
    """A list of arguments, or one string that is split as a shell would."""
    try:
        words = shlex.split(value) if isinstance(value, str) else list(map(str, value))
    except (TypeError, ValueError) as error:
        raise UsageError(f'{error}. Write a list, such as ["a", "b"].') from None
    return tuple(map(_one_line, words))


def _one_line(value: Any) -> str:
    if isinstance(value, list | dict) or re.search(r"[\n\r\0]", str(value)):
        raise UsageError(f"{value!r} must be one line of text.")
    return str(value)


def _time_limit(value: Any) -> str:
    """As sbatch takes it, where a bare number is minutes, or with a unit as in `90m`."""
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|UNLIMITED|INFINITE", text := str(value).strip(), re.I):
        return text
    return str(math.ceil(parse_seconds(text) / 60))


def _gpus(value: Any) -> int | str:
    """A number of GPUs, or their type and number as in `h100:8`."""
    match = re.fullmatch(r"(?:([\w.-]+):)?(\d+)(?:\.0*)?", str(value).strip(), re.ASCII)
    if not match or int(match[2]) > _MOST_GPUS:
        raise UsageError(
            f"{value!r} is not a number from 0 to {_MOST_GPUS}. Write it like 8, or like h100:8."
        )
    return f"{match[1]}:{match[2]}" if match[1] else int(match[2])


Words = Annotated[tuple[str, ...], _words]
Line = Annotated[str, _one_line]


@dataclass(frozen=True, kw_only=True)
class Site:
    partition: Line | None = None
    account: Line | None = None
    time: Annotated[str, _time_limit] | None = None
    nodelist: Line | None = None
    nodes: Nodes | None = None
    gpus_per_node: Annotated[int | str, _gpus] | None = None
    exclusive: bool = True
    """Whole nodes, because another job's traffic would affect the results."""
    sbatch: Words = ()
    """Further options for the job."""
    modules: Words = ()
    """Loaded in the batch script."""
    env: Variables = field(default_factory=dict)
    """Variables for the ranks. A notebook's `env` overrides them."""
    python: Line | None = None
    """The ranks' interpreter."""
    container: Line | None = None
    """An image for Pyxis."""
    mounts: Words = ()
    """What Pyxis mounts, besides rackbook, the run folder and the working directory."""
    prefix: Words = ()
    """A command that the ranks run under, such as `apptainer exec --nv image.sif`."""
    kubernetes: Annotated[Settings, from_table] = field(default_factory=Settings)

    def __post_init__(self) -> None:
        convert_fields(self)

    def overridden(self, sbatch: Sequence[str] = (), **options: str | None) -> "Site":
        """These settings under those of the command line."""
        # `--comment=a b` is one word, and `-C gpu` is two.
        words = [w for arg in sbatch for w in ([arg] if re.match(r"--\S+=", arg) else _words(arg))]
        given: dict[str, Any] = {name: value for name, value in options.items() if value}
        pods = {name: given.pop(name) for name in given.keys() & kinds(Settings)}
        given["kubernetes"] = replace(self.kubernetes, **pods)
        return replace(self, sbatch=(*self.sbatch, *words), **given)

    def job_options(self, nodes: int | None) -> list[str]:
        """The options that sbatch and salloc share."""
        options = {
            "nodes": nodes or self.nodes or (None if self.nodelist else 1),
            "gpus-per-node": self.gpus_per_node,
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "nodelist": self.nodelist,
        }
        own = {word.partition("=")[0] for word in self.sbatch}
        whole = self.exclusive and not own & {"--oversubscribe", "-s"}
        has_memory = own & {"--mem", "--mem-per-cpu", "--mem-per-gpu"}
        return [
            *(f"--{name}={value}" for name, value in options.items() if value),
            # --exclusive gives every CPU of a node, and leaves its memory at the site's default.
            *(["--exclusive"] if whole else []),
            *(["--mem=0"] if whole and not has_memory else []),
            *self.sbatch,
        ]


def find() -> Path | None:
    if named := os.environ.get(VARIABLE):
        return Path(named)
    home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    paths = (Path(folder, "rackbook.toml") for folder in (Path.cwd(), CHECKOUT, home) if folder)
    return next(filter(os.path.isfile, paths), None)


def read() -> Site:
    """The site's settings, or the defaults where it has none."""
    if (path := find()) is None:
        return Site()
    if path.suffix == ".json":  # a rerun's own run.json
        return Site(**read_record(path).get("site", {}))
    text = files.read_typed(path)
    try:
        return from_settings(Site, tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path}: {error}. Write a setting like: partition = "gpu"') from None
    except FieldError as error:
        key = re.escape(error.field).replace("_", "[-_]")
        match = re.search(rf"^[ \t\[]*{key}\b", text, re.I | re.M)
        line = f", line {text.count(chr(10), 0, match.start()) + 1}" if match else ""
        raise UsageError(f"{path}{line}: {error}") from None
