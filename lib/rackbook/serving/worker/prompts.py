"""Prompts that are in no server's prefix cache: synthetic ones, or those of the user's file."""

import json
import random
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

# Decoding and re-encoding random tokens changes their number. Each of these 256 words is one token
# in the common vocabularies, so a prompt of a given length can be made without a tokenizer.
WORDS = """
the of and to in is that for it as was with be by on not sea this are or his from at which but have
an had they you were their one all we can her has there been sun more when will would who so no time
year people way day man thing woman life child world school state family student group country
problem hand part place case week company system program question work government number night point
home water room mother area money story fact month lot right study book eye job word business issue
side kind head house service friend father power hour game line end member law car city community
name team minute idea body information back parent face others level office door health person art
war history party result change morning reason research girl moment air teacher force education good
new first last long great little own other old big high different small large next early young
important few public bad same wind make know take see come think look want give use find tell ask
seem feel try leave call keep begin help show hear play run move live believe bring happen write
provide sit stand lose pay meet include continue set learn lead understand watch follow stop create
speak read allow add spend grow open walk win offer remember love consider appear buy wait serve
send expect build stay fall cut reach remain river tree road light stone field table paper music
food green blue red white black
""".split()  # noqa: SIM905

_TAG_WORDS = 4


class Prompt(NamedTuple):
    messages: list[dict[str, Any]]
    output_tokens: int | None = None

    @property
    def text(self) -> str:
        return "\n".join(_text_of(message.get("content")) for message in self.messages)


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return " ".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content or "")


@dataclass(frozen=True)
class Prompts:
    """The numbered prompts of one point. Every process makes the same prompt for a number.

    `salt` is random for each point, and does not depend on the seed. Otherwise, a second run with
    the same seed would find the first run's prompts in the server's prefix cache.
    """

    salt: str
    input_tokens: int
    output_tokens: int
    shared_prefix: float = 0
    file: str | None = None  # from `prompt_file.plain_copy`
    seed: int = 0

    def make(self, index: int) -> Prompt:
        """Return the prompt with this number. Warm-up requests have negative numbers."""
        if self.file:
            return self._from_file(self.file, index)
        shared = min(round(self.shared_prefix * self.input_tokens), self.input_tokens - 1)
        words = self._words("shared", shared) + self._words(index, self.input_tokens - shared)
        return Prompt([{"role": "user", "content": " ".join(words)}], self.output_tokens)

    def _words(self, key: object, number: int) -> list[str]:
        return [WORDS[byte] for byte in random.Random(f"{self.salt} {key}").randbytes(number)]

    def _from_file(self, file: str, index: int) -> Prompt:
        """Each pass through the file adds a new prefix, so a repeated line misses the cache."""
        lines = _shuffled(file, self.seed)
        lap, place = divmod(index, len(lines))
        (first, *rest), output_tokens = lines[place]
        tag, content = " ".join(self._words(lap, _TAG_WORDS)), first.get("content") or ""
        listed = isinstance(content, list)
        content = [{"type": "text", "text": tag}, *content] if listed else f"{tag}\n{content}"
        return Prompt([first | {"content": content}, *rest], output_tokens or self.output_tokens)


@lru_cache(maxsize=1)
def _shuffled(file: str, seed: int) -> list[Prompt]:
    with Path(file).open("rb") as text:
        lines = [Prompt(*json.loads(line)) for line in text]
    random.Random(seed).shuffle(lines)
    return lines
