"""The parameters of the notebook. Every command imports this, so numpy is imported late."""

import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rackbook.context_parallel.planning.limits import (
    MAX_BATCHES,
    MAX_BLOCK,
    MAX_BLOCKS,
    MAX_DOCUMENTS,
    MAX_RANKS,
)
from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user, find_files
from rackbook.inputs.spec import FieldError, convert_fields, documented, parameter
from rackbook.inputs.units import parse_size
from rackbook.inputs.values import Files, between, convert, dtype_of, one_of, some_of, split

if TYPE_CHECKING:
    from rackbook.context_parallel.planning.masks import Ints, Mask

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
    """Convert `documents` to the name of a distribution, to lengths, or to file names."""
    if not isinstance(value, os.PathLike) and not os.path.lexists(str(value)):
        items = split(value)
        if all(_LENGTH.fullmatch(str(item)) for item in items):
            if not items:
                raise UsageError("give at least one length, such as 4096,300.")
            return tuple(map(_tokens, items))
        if isinstance(value, str) and value.strip().replace("-", "").isalpha():
            return one_of(value, DISTRIBUTIONS)
    # Without the ./, a folder named 2024 would be read back from the record as a length.
    return tuple(f"./{name}" if _LENGTH.fullmatch(name) else name for name in convert(value, Files))


def _plans(value: Any) -> tuple[str, ...]:
    names: list[str] = []
    for item in map(str, split(value)):
        source, colon, _ = item.rpartition(":")
        if source.endswith(".py") and not expand_user(source).is_file():
            raise UsageError(f"no file found at {source!r}. The current directory is {Path.cwd()}.")
        names += [item] if colon else some_of([item], PLANS)
    return tuple(dict.fromkeys(names if BASELINE in names else [BASELINE, *names]))


Tokens = Annotated[int, _tokens]


@documented
@dataclass(frozen=True, kw_only=True)
class Study:
    """The attention mask, the sharding plans to compare on it, and how to time them."""

    mask: Literal["documents", "causal", "sliding_window", "prefix_lm"] = parameter(
        "documents", "documents (causal per document), causal, sliding_window or prefix_lm."
    )
    tokens: Tokens | None = parameter(
        None, "Sequence length, such as 1M. Default: 8K, or the total of your documents."
    )
    documents: Annotated[Any, _documents] | None = parameter(
        None,
        "Document lengths, files that list them, or a distribution to draw them from: lognormal "
        "(the default), exponential, uniform or pareto.",
    )
    mean_length: Tokens = parameter("2K", "Mean length of random documents, in tokens.")
    batches: Annotated[int, between(1, MAX_BATCHES)] | None = parameter(
        None, "Number of sequences to count. Default: 16 random ones, or all of yours."
    )
    window: Tokens = parameter("1K", "For sliding_window: the number of tokens that a query sees.")
    prefix: Tokens = parameter("1K", "For prefix_lm: the length of the bidirectional prefix.")
    block_mask: Files | None = parameter(
        None, "Files with a square matrix of 0 and 1, to use as the mask instead."
    )
    block: Annotated[int, between(1, MAX_BLOCK)] = parameter(128, "Block size, in tokens.")
    ranks: Annotated[int, between(1, MAX_RANKS)] = parameter(
        4, "Number of ranks that share a sequence. It may exceed the number of devices."
    )
    plans: Annotated[tuple[str, ...], _plans] = parameter(
        "all", "Plans to compare, such as ptrr,balanced. Add your own as file.py:function."
    )
    timing: Literal["auto", "always", "never"] = parameter(
        "auto", "Whether to time attention: always, never or auto (unless too slow on a CPU)."
    )
    batch_size: Annotated[int, between(1, 4096)] = parameter(
        1, "Sequences per timed call. They all use the same mask."
    )
    heads: Annotated[int, between(1, 1024)] = parameter(1, "Number of attention heads.")
    head_dim: Annotated[int, between(16, 512)] = parameter(64, "Dimension of each head.")
    dtype: Annotated[str, dtype_of("auto", "float32", "bfloat16", "float16")] = parameter(
        "auto", "float32, bfloat16 or float16. auto is bfloat16 on GPUs and float32 on CPUs."
    )
    iterations: Annotated[int, between(1, 10_000)] = parameter(
        4, "Timings per rank and launch. The fastest one is used."
    )
    seed: Annotated[int, between(0, 2**32 - 1)] = parameter(
        0, "Random seed for the document lengths and the input tensors."
    )

    def __post_init__(self) -> None:
        convert_fields(self)
        if self.documents and (self.block_mask or self.mask == "causal"):
            other = "block_mask" if self.block_mask else "mask=causal"
            raise FieldError(
                "documents", f"it cannot be combined with {other}. Remove one of them."
            )
        if self.block_mask and self.mask != "documents":
            raise FieldError("mask", "it cannot be combined with block_mask. Remove one of them.")
        try:
            longest, batches = self.longest, self.batch_count
        except UsageError as error:
            raise FieldError("block_mask" if self.block_mask else "documents", error) from None
        if -(-longest // (self.block * self.ranks)) * self.ranks > MAX_BLOCKS:
            raise FieldError(
                "tokens",
                f"a sequence of {longest:,} tokens exceeds the limit of {MAX_BLOCKS:,} blocks. "
                "Set `tokens` to a shorter length, or increase `block`.",
            )
        if self.distribution and longest > self.mean_length * MAX_DOCUMENTS:
            text = f"a sequence would exceed the limit of {MAX_DOCUMENTS:,} documents. Increase it."
            raise FieldError("mean_length", text)
        if batches > MAX_BATCHES:
            text = f"the input has {batches:,} batches. Set `batches` to {MAX_BATCHES:,} or fewer."
            raise FieldError("batches", text)

    @property
    def distribution(self) -> str | None:
        """The distribution of the document lengths, or None if they are not random."""
        if not self.documents and not self.block_mask and self.mask == "documents":
            return "lognormal"
        return self.documents if isinstance(self.documents, str) else None

    @property
    def longest(self) -> int:
        """The length of the longest sequence, in tokens."""
        if self.block_mask:
            return max(mask.tokens for mask in self.given_masks)
        return self.tokens or max(self._given_tokens, default=_DEFAULT_TOKENS)

    @property
    def batch_count(self) -> int:
        if self.distribution:
            return self.batches or _DEFAULT_BATCHES
        available = len(self.given_masks or self.given_lengths) or 1
        if self.given_lengths and self.tokens:
            available = -(-sum(self._given_tokens) // self.tokens)
        return min(available, self.batches or available)

    @property
    def _given_tokens(self) -> list[int]:
        return [int(lengths.sum(dtype=float)) for lengths in self.given_lengths]

    @cached_property
    def given_lengths(self) -> list["Ints"]:
        """The user's document lengths, one array per batch."""
        if not isinstance(self.documents, tuple):
            return []
        from rackbook.context_parallel import readers
        from rackbook.context_parallel.planning.masks import as_lengths

        if isinstance(self.documents[0], int):
            return [as_lengths(self.documents)]
        paths = find_files(self.documents)
        return [batch for path in paths for batch in readers.read_lengths(path)]

    @cached_property
    def given_masks(self) -> list["Mask"]:
        """The user's block masks, one per file."""
        if not self.block_mask:
            return []
        from rackbook.context_parallel import readers

        return [readers.read_mask(path, self.block) for path in find_files(self.block_mask)]
