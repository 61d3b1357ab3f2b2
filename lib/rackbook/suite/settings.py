"""Parameter values as they were typed, on the command line or in a YAML file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from rackbook.errors import UsageError
from rackbook.inputs import files
from rackbook.inputs.values import Unquoted, split
from rackbook.prose import squash

_MOST_VALUES = 100_000  # YAML's aliases let a small file stand for billions


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any  # text, or lists and mappings of text; for a sweep, a list of those
    origin: str = ""  # the file and line, for an error
    swept: bool = False

    def refuse(self, message: object) -> UsageError:
        return UsageError(f"{self.origin}: {message}" if self.origin else str(message))


def from_options(options: Sequence[str], *, swept: bool = False) -> Iterator[Setting]:
    for option in options:
        key, equals, value = option.partition("=")
        if not equals or not key.strip():
            form = "--sweep KEY=A,B" if swept else "-p KEY=VALUE"
            raise UsageError(f"{option!r} has no value. Write it as {form}, with no space.")
        yield Setting(key.strip(), split(value) if swept else value, swept=swept)


def from_file(path: Path) -> Iterator[Setting]:
    """A mapping of parameters. Under the key `sweep`, each has a list of values.

    YAML's own guesses are not used, since it reads 1:30:00 as 5400 and 2.10 as 2.1.
    """
    text = files.read_typed(path)
    if not text:  # one with only comments was meant so
        raise UsageError(f"{path} is empty. Write `key: value` lines in it, or leave out -f.")
    try:
        documents = [root for root in yaml.compose_all(text, yaml.BaseLoader) if root.value != ""]
        if documents[1:]:
            raise _Reader(path).refuse(documents[1], "a second document starts. Remove the `---`.")
        for root in documents:
            yield from _Reader(path).settings(root)
    except yaml.MarkedYAMLError as error:
        # The problem shows where the parser gave up; the context, where the fault began.
        began = error.context_mark if "scanning" in (error.context or "") else None
        mark = began or error.problem_mark
        hint = "Indent with spaces, not tabs." if "\\t" in str(error) else "Write `key: value`."
        line = mark.line + 1 if mark else 1
        raise UsageError(f"{path}, line {line}: {error.problem}. {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: this is not text. Save it as plain YAML.") from None
    except RecursionError:
        raise UsageError(f"{path} is nested too deeply, or contains itself.") from None


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._values = path, 0

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def refuse(self, node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{self._origin(node)}: {message}")

    def settings(self, root: yaml.Node, *, swept: bool = False) -> Iterator[Setting]:
        for key, node in self._entries(root, same=squash):
            if key.value.lower() == "sweep" and not swept:
                yield from self.settings(node, swept=True)
            else:
                value = self._value(node)
                value = split(value) if swept else value
                yield Setting(key.value, value, self._origin(key), swept)

    def _entries(
        self, node: yaml.Node, same: Callable[[str], str] = str
    ) -> list[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise self.refuse(node, "expected `key: value`, with a space after the colon.")
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.refuse(key, "a key must be a plain name.")
            if same(key.value) in seen:
                raise self.refuse(key, f"{key.value} is given twice. Keep one.")
            seen.add(same(key.value))
        return list(node.value)

    def _value(self, node: yaml.Node) -> Any:
        self._values += 1
        if self._values > _MOST_VALUES:
            raise self.refuse(node, f"the file has over {_MOST_VALUES:,} values.")
        if isinstance(node, yaml.ScalarNode):
            if node.style:
                return node.value
            return None if node.value.lower() in ("", "~", "null") else Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        return {key.value: self._value(item) for key, item in self._entries(node)}
