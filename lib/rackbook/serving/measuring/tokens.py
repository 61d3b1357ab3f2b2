"""Token counts for responses without a `usage` field. Chunks are never counted as tokens."""

from typing import Any

from rackbook.errors import UsageError
from rackbook.inputs.paths import expand_user
from rackbook.serving.measuring.pool import Row
from rackbook.serving.worker.prompts import Prompts


def load_tokenizer(name: str) -> Any:
    """Load a tokenizer.json, a folder that has one, or a model's name on the Hugging Face hub."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise UsageError("tokenizer: this needs `pip install tokenizers`.") from None
    path = expand_user(name)
    try:
        if path.exists():
            tokenizer = Tokenizer.from_file(str(path / "tokenizer.json" if path.is_dir() else path))
        else:
            tokenizer = Tokenizer.from_pretrained(name)
    except Exception as error:  # the library raises no more specific type
        reason = str(error).strip().partition("\n")[0][:200]
        raise UsageError(
            f"tokenizer: cannot load {name} ({reason}). Give the path of a tokenizer.json."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def count_tokens(rows: list[Row], prompts: Prompts, tokenizer: Any) -> None:
    """Fill in the token counts and `counted_by`. Tokenizing is slow, so call it after a point."""

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    for row in rows:
        if "error" in row:
            continue
        text, asked = row.pop("text", ""), row["asked_output_tokens"]
        # A server also reports `length` when it stops at its own, lower limit. To rule that out,
        # use a lower bound: each chunk and each word has at least one token.
        at_least = max(row["chunks"], len(text.split()))
        if row["output_tokens"]:
            row["counted_by"] = "usage"
        elif tokenizer:
            row |= {"counted_by": "tokenizer", "output_tokens": length(text)}
        elif row["finish_reason"] == "length" and 0.9 * asked <= at_least <= asked:
            row |= {"counted_by": "max_tokens", "output_tokens": asked}
        else:
            row["counted_by"] = "nothing"
        if tokenizer and not row["input_tokens"]:
            row["input_tokens"] = length(prompts.make(row["request"]).text)
