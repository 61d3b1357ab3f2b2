import gzip
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rackbook
from rackbook.serving import prompt_file
from rackbook.serving.measuring import small_model
from rackbook.serving.worker.prompts import WORDS, Prompts
from serving.measuring import need_small_model


def test_a_real_tokenizer_finds_the_length_that_was_asked_for():
    need_small_model()
    from huggingface_hub import try_to_load_from_cache

    from rackbook.serving.measuring.tokens import load_tokenizer

    tokenizer = load_tokenizer(try_to_load_from_cache(small_model.MODEL, "tokenizer.json"))
    assert len(tokenizer.encode(" " + " ".join(WORDS))) == len(set(WORDS)) == 256
    lengths = {len(tokenizer.encode(Prompts("s", 3000, 1).make(n).text)) for n in range(20)}
    assert lengths <= {3000, 3001}  # the first word has no space before it


@given(st.integers(1, 500), st.floats(0, 0.999), st.integers(-100, 100))
def test_prompts_have_their_length_and_share_their_prefix(length, share, index):
    one, other = (Prompts("s", length, 1, share).make(n).text.split() for n in (index, index + 1))
    shared = min(round(share * length), length - 1)
    assert len(one) == len(other) == length
    assert one[:shared] == other[:shared]
    assert length - shared < 4 or one[shared : shared + 4] != other[shared : shared + 4]


def test_a_file_is_read_however_it_was_saved(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "c"}]}]
    lines = ["é\u2028", {"text": "b", "output_length": 5}, {"body": {"messages": parts}}]
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in lines)
    (tmp_path / "p.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    read = [(prompt.text, prompt.output_tokens) for prompt in prompt_file.read(tmp_path / "p.gz")]
    assert read == [("é\u2028", None), ("b", 5), ("c", None)]
    with prompt_file.plain_copy(tmp_path / "p.gz") as copy:
        made = [Prompts("s", 1, 8, file=copy).make(number) for number in range(3)]
    assert {(it.text[-1], it.output_tokens) for it in made} == {("\u2028", 8), ("b", 5), ("c", 8)}
    assert not Path(copy).exists()


@pytest.mark.parametrize(
    "line", ["plain words", '{"question": "a"}', '{"prompt": "a", "max_tokens": 0}', '"\\ud83d"']
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "p.jsonl").write_text(f'"fine"\n{line}\n')
    with pytest.raises(rackbook.Error, match=r"p\.jsonl, line 2"):
        prompt_file.read(tmp_path / "p.jsonl")
