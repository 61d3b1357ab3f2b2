"""What users' programs may rely on. Names and arguments may be added, but never removed."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from rackbook.cli import load_commands
from rackbook.launch.rank import Rank
from rackbook.run import Run
from rackbook.suite import catalog
from support import ROOT, need

PROMISED = Path(__file__).with_name("public_api.txt")


def takes(function):
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


def exported():
    for path in sorted((ROOT / "lib").rglob("__init__.py")):
        package = import_module(".".join(path.parent.relative_to(ROOT / "lib").parts))
        for name in getattr(package, "__all__", ()):
            yield package, name


def surface():
    """Each Python name with its arguments, command with its options, and notebook's parameters."""
    for package, name in exported():
        is_plain = name in ("Error", "Files", "Mask", "Size")  # which nobody calls
        yield f"{package.__name__}.{name}: {'' if is_plain else takes(getattr(package, name))}"
    calls = [Run.launch, Run.spec, Run.save, Run.add, Run.answer, Run.skip]
    calls += [Run.finish, Run.report]
    for call in (*calls, Rank.join, Rank.time, Rank.progress, Rank.record):
        module = call.__module__.removesuffix(".runtime")
        yield f"{module}.{call.__qualname__}: {takes(call)}"
    for name, command in sorted(load_commands().commands.items()):
        shown = (option for option in command.params if not getattr(option, "hidden", False))
        flags = (flag for option in shown for flag in option.opts if flag[0] == "-")
        yield f"rackbook {name}: {' '.join(flags)}"
    for notebook in map(catalog.read, catalog.shipped()):
        yield f"{notebook.path.name}: {' '.join(notebook.parameters)}"


def test_the_public_surface_is_the_one_that_is_listed():
    need(find_spec("torchrec"), "TorchRec is not installed")
    assert [line.strip() for line in surface()] == PROMISED.read_text().splitlines()


def arguments_by_name(path):
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return {name: arguments.split() for name, _, arguments in lines}


@pytest.mark.parametrize("release", sorted(ROOT.glob("tests/released/*/public_api.txt")))
def test_every_released_name_is_still_listed_with_its_arguments_in_order(release):
    today = arguments_by_name(PROMISED)
    for name, arguments in arguments_by_name(release).items():
        assert [word for word in today[name] if word in arguments] == arguments, name


def test_every_public_name_has_help():
    need(find_spec("torchrec"), "TorchRec is not installed")
    for package, name in exported():
        if name not in ("Files", "Size"):  # annotations, which cannot have a docstring
            assert len(inspect.getdoc(getattr(package, name)).split()) >= 12, name
