"""Small pieces of English for findings and errors."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ch') else 's'}"


def listing(items: Iterable[object], most: int = 6) -> str:
    """`a, b and c`, cut short so that a thousand items read as well as three."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def squash(name: str) -> str:
    """A name without its case and punctuation: `AllReduce` and `all-reduce` are one."""
    return re.sub(r"[\W_]", "", name.lower())


def suggest(typed: str, choices: Iterable[str]) -> str:
    """The nearest choice, or else all of them."""
    known = {squash(choice): choice for choice in choices}
    if near := get_close_matches(squash(typed), known, n=1):
        return f"Did you mean {known[near[0]]!r}?"
    return f"Choose from: {', '.join(known.values())}." if known else "There are none."
