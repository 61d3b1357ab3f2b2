"""The available notebooks and their parameters. Nothing here starts a kernel."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs import spec
from rackbook.launch.job import Job
from rackbook.notebook.parameters import Parameter, declared
from rackbook.prose import squash, suggest
from rackbook.record.provenance import CHECKOUT, PACKAGE

FOLDER = (CHECKOUT or PACKAGE) / "notebooks"


@dataclass(frozen=True)
class Notebook:
    path: Path
    question: str
    parameters: dict[str, Parameter]
    presets: dict[str, dict[str, Any]]
    specs: list[type]  # dataclasses that check its parameters
    in_all: bool  # false for one that cannot run on its defaults
    optional: dict[str, list[str]]  # the `cases` and `metrics` that only some of its runs have

    @property
    def name(self) -> str:
        return self.path.stem

    def extras(self, parameters: dict[str, Any]) -> list[str]:
        """The optional dependencies that these parameters need. A spec names one as `extra`."""
        return list(filter(None, self._of_specs("extra", parameters)))

    def needs_mpi(self, parameters: dict[str, Any]) -> bool:
        return any(self._of_specs("needs_mpi", parameters))

    def _of_specs(self, name: str, parameters: dict[str, Any]) -> list[Any]:
        kinds = (kind for kind in self.specs if hasattr(kind, name))
        return [getattr(spec.build(kind, parameters), name) for kind in kinds]


def read(path: Path, text: str | None = None) -> Notebook:
    """The notebook at `path`, or one that is yet to be written there."""
    try:
        document = json.loads(text or path.read_text(encoding="utf-8-sig"))
        cells = [cell | {"source": "".join(cell["source"])} for cell in document["cells"]]
        tagged = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
        parameters = declared(tagged[0]["source"]) if tagged else {}
        settings = document["metadata"].get("rackbook", {})
        specs = [_import(name) for name in settings.get("specs", [])]
    except SyntaxError as error:
        raise UsageError(
            f"{path}: line {error.lineno} of its parameters cell: {error.msg}."
        ) from None
    except (ImportError, OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} cannot be read as a notebook: {error!r}.") from None
    # In a notebook that does not use rackbook, `device` or `timeout` may mean anything.
    if any("rackbook" in cell["source"] for cell in cells if cell["cell_type"] == "code"):
        specs.append(Job)
    kinds = {name: kind for checker in specs for name, kind in spec.kinds(checker).items()}
    prose = "\n".join(cell["source"] for cell in cells if cell["cell_type"] == "markdown")
    title = re.search(r"^# +(.+)", prose, re.M)
    return Notebook(
        path,
        title[1] if title else "",
        {name: replace(p, kind=kinds.get(name, p.kind)) for name, p in parameters.items()},
        {"quick": {}, **settings.get("presets", {})},
        specs,
        settings.get("in_all", True),
        settings.get("optional", {}),
    )


def _import(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(import_module(module), attribute)


def shipped() -> list[Path]:
    return sorted(FOLDER.glob("*.ipynb"))


def select(names: Sequence[str]) -> list[Notebook]:
    """The notebooks meant by names, paths and `all`, each once."""
    ours = {path.stem: path for path in shipped()}
    spelled = {squash(name): path for name, path in ours.items()}
    paths: list[Path] = []
    for name in names:
        if name == "all":
            paths += [path for path in ours.values() if read(path).in_all]
        elif name.endswith(".ipynb") and Path(name).is_file():
            paths.append(Path(name))
        elif "/" not in name and (path := spelled.get(squash(name.removesuffix(".ipynb")))):
            paths.append(path)
        elif Path(f"{name}.ipynb").is_file():
            paths.append(Path(f"{name}.ipynb"))
        else:
            hint = (
                "To set a parameter, use -p KEY=VALUE."
                if "=" in name
                else suggest(Path(name).stem, ours)
            )
            if Path(name).is_file():
                hint = "To give a parameter several files, join them with commas or quote a glob."
            raise UsageError(f"there is no notebook {name!r}. {hint}")
    return [read(path) for path in dict.fromkeys(path.resolve() for path in paths)]
