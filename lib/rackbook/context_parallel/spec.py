"""What to count and run. Every command imports this, so numpy waits until it is needed."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rackbook.context_parallel.limits import (
    MAX_BATCHES,
    MAX_BLOCK,
    MAX_BLOCKS,
    MAX_DOCUMENTS,
    MAX_RANKS,
)
from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user, find_files
from rackbook.inputs.spec import FieldError, convert_fields
from rackbook.inputs.units import parse_size
from rackbook.inputs.values import Files, between, choose, convert, split

if TYPE_CHECKING:
    from rackbook.context_parallel.masks import Ints, Mask

PLANS = ("contiguous", "head_tail", "document_head_tail", "striped", "ptrr", "balanced")
BASELINE = "head_tail"
DISTRIBUTIONS = ("lognormal", "exponential", "uniform", "pareto")
_DEFAULT_TOKENS = 8192
_DEFAULT_BATCHES = 16
_LENGTH = re.compile(r"[-+\d._ ]+[kKmM]?")


def _tokens(value: Any) -> int:
    try:
        return parse_size(value)
    except UsageError:
        raise UsageError(f"{value!r} is not a number of tokens, such as 300, 8K or 1M.") from None


def _documents(value: Any) -> Any:
    """A distribution's name, lengths, or the files that hold them."""
    if not isinstance(value, os.PathLike) and not os.path.lexists(str(value)):
        items = split(value)
        if all(_LENGTH.fullmatch(str(item)) for item in items):
            if not items:
                raise UsageError("give at least one length, such as 4096,300.")
            return tuple(map(_tokens, items))
        if isinstance(value, str) and value.strip().replace("-", "").isalpha():
            return choose(value, {name: name for name in DISTRIBUTIONS})
    # Recorded as it is, a folder named 2024 would come back as a length.
    return tuple(f"./{name}" if _LENGTH.fullmatch(name) else name for name in convert(value, Files))


def _plans(value: Any) -> tuple[str, ...]:
    spellings = {name: (name,) for name in PLANS} | {"all": PLANS}
    names: list[str] = []
    for item in map(str, split(value)):
        source, colon, _ = item.rpartition(":")
        if source.endswith(".py") and not expand_user(source).is_file():
            raise UsageError(f"no file found at {source!r}, looking from {Path.cwd()}.")
        names += [item] if colon else choose(item, spellings)
    return tuple(dict.fromkeys(names if BASELINE in names else [BASELINE, *names]))


def _dtype(value: Any) -> str:
    spellings = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
    own = {name: name for name in ("auto", *spellings.values())}
    return choose(str(value).removeprefix("torch."), own | spellings)


Tokens = Annotated[int, _tokens]


@dataclass(frozen=True, kw_only=True)
class Study:
    """Plans on a kind of mask. The notebook's parameters cell explains each field."""

    mask: Literal["documents", "causal", "sliding_window", "prefix_lm"] = "documents"
    tokens: Tokens | None = None
    documents: Annotated[Any, _documents] | None = None
    mean_length: Tokens = 2048
    batches: Annotated[int, between(1, MAX_BATCHES)] | None = None
    window: Tokens = 1024
    prefix: Tokens = 1024
    block_mask: Files | None = None
    block: Annotated[int, between(1, MAX_BLOCK)] = 128
    ranks: Annotated[int, between(1, MAX_RANKS)] = 4
    plans: Annotated[tuple[str, ...], _plans] = PLANS
    timing: Literal["auto", "always", "never"] = "auto"
    batch_size: Annotated[int, between(1, 4096)] = 1
    heads: Annotated[int, between(1, 1024)] = 1
    head_dim: Annotated[int, between(16, 512)] = 64
    dtype: Annotated[str, _dtype] = "auto"
    iterations: Annotated[int, between(1, 10_000)] = 4
    seed: Annotated[int, between(0, 2**32 - 1)] = 0

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.documents and (self.block_mask or self.mask == "causal"):
            other = "block_mask" if self.block_mask else "mask=causal"
            raise FieldError("documents", f"{other} has no documents. Leave one of them out.")
        if self.block_mask and self.mask != "documents":
            raise FieldError("mask", "block_mask is the whole mask. Leave one of them out.")
        try:
            longest, batches = self.longest, self.batch_count
        except UsageError as error:
            raise FieldError("block_mask" if self.block_mask else "documents", error) from None
        if -(-longest // (self.block * self.ranks)) * self.ranks > MAX_BLOCKS:
            raise FieldError(
                "tokens",
                f"a sequence of {longest:,} tokens has over {MAX_BLOCKS:,} blocks, which is the "
                "limit. Set tokens to pack shorter ones, or raise block.",
            )
        if self.distribution and longest > self.mean_length * MAX_DOCUMENTS:
            text = f"a sequence would have over {MAX_DOCUMENTS:,} documents, the limit. Raise it."
            raise FieldError("mean_length", text)
        if batches > MAX_BATCHES:
            raise FieldError("batches", f"these files fill {batches:,}. Set up to {MAX_BATCHES:,}.")

    @property
    def distribution(self) -> str | None:
        """That of the documents' lengths, where they are drawn."""
        if not self.documents and not self.block_mask and self.mask == "documents":
            return "lognormal"
        return self.documents if isinstance(self.documents, str) else None

    @property
    def longest(self) -> int:
        """The tokens of the longest sequence."""
        if self.block_mask:
            return max(mask.tokens for mask in self.given_masks)
        return self.tokens or max(self._given_tokens, default=_DEFAULT_TOKENS)

    @property
    def batch_count(self) -> int:
        if self.distribution:
            return self.batches or _DEFAULT_BATCHES
        held = len(self.given_masks or self.given_lengths) or 1
        if self.given_lengths and self.tokens:
            held = -(-sum(self._given_tokens) // self.tokens)
        return min(held, self.batches or held)

    @property
    def _given_tokens(self) -> list[int]:
        return [int(lengths.sum(dtype=float)) for lengths in self.given_lengths]

    @cached_property
    def given_lengths(self) -> list["Ints"]:
        """The user's own batches of documents, if there are any."""
        if not isinstance(self.documents, tuple):
            return []
        from rackbook.context_parallel import masks, readers

        if isinstance(self.documents[0], int):
            return [masks.as_lengths(self.documents)]
        paths = find_files(self.documents)
        return [batch for path in paths for batch in readers.read_lengths(path)]

    @cached_property
    def given_masks(self) -> list["Mask"]:
        """The user's own block masks, one a file."""
        if not self.block_mask:
            return []
        from rackbook.context_parallel import readers

        return [readers.read_mask(path, self.block) for path in find_files(self.block_mask)]
