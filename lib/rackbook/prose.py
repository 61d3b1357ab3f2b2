"""Small pieces of English for findings and errors."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith(('ch', 's')) else 's'}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."


def listing(items: Iterable[object], most: int = 6) -> str:
    """Join items as `a, b and c`. A list longer than `most` ends with a count of the rest."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def squash(name: str) -> str:
    """Remove case and punctuation, so that `AllReduce` matches `all-reduce`."""
    return re.sub(r"[\W_]", "", name.lower())


def suggest(typed: str, choices: Iterable[str]) -> str:
    """Suggest the closest choice. Without a close match, list all choices."""
    known = {squash(choice): choice for choice in choices}
    if near := get_close_matches(squash(typed), known, n=1):
        return f"Did you mean {known[near[0]]!r}?"
    return f"Choose from: {', '.join(known.values())}." if known else "There are none."


def in_notebook_syntax(text: str) -> str:
    """Rewrite advice such as `-p max_bytes=1G` as the assignment `max_bytes = "1G"`."""

    def assignment(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name.isupper():  # an environment variable for the ranks
            return f'`env = {{"{name}": "{value}"}}`'
        if value.lower() in ("true", "false", "none"):
            return f"`{name} = {value.capitalize()}`"
        is_number = re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value)
        return f"`{name} = {value}`" if is_number else f'`{name} = "{value}"`'

    return re.sub(r"`-p (\w+)=([^`]+)`", assignment, text)
