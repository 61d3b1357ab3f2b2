"""From parameters and files to masks."""

import gzip
import json
import os
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.context_parallel import Study
from rackbook.context_parallel.analysis.batches import draw, masks_of, pack
from rackbook.context_parallel.planning.limits import MAX_CHARACTERS, MAX_DOCUMENTS
from rackbook.context_parallel.spec import DISTRIBUTIONS
from rackbook.errors import UsageError

BATCHES = st.lists(st.lists(st.integers(1, 10**6), min_size=1, max_size=6), min_size=1, max_size=5)


def lengths(**parameters):
    study = Study(**parameters)
    assert Study(**json.loads(json.dumps(asdict(study)))) == study  # as it travels to a kernel
    return [mask.documents.tolist() for mask in masks_of(study)]


def from_file(content, **parameters):
    Path("lengths").write_bytes(content if isinstance(content, bytes) else content.encode())
    return lengths(documents="lengths", **parameters)


@pytest.mark.parametrize(
    "content",
    [
        "4096\n300\n7\n",
        "4096, 300, 7",
        "4096 300\t7",
        "[4096,\n 300,\n 7]",
        "# from the loader\n\n4096\r\n300  # short\r\n0\r\n7\r\n",
        "4096.0\n300.0\n7.0\n",
        "4.096000000000000000e+03\n3.000000000000000000e+02\n7.000000000000000000e+00\n",
        "size\n4096\n300\n7\n",
        ",n_tokens\n0,4096\n1,300\n2,7\n",
        'Name;Length\n"a;b";4096\nc;300\nd;7\n;\n',
        '{"id": 1, "length": 4096}\n{"id": 2, "length": 300}\n{"id": 3, "length": 7}\n',
        '{"text": "C# // 1", "token_count": 4096}\n{"length": 300}\n{"length": 7}\n',
        'Report,\n\n#,length\n#1,"4,096"\n#2,300\n#,length\n#3,7\n',
        "task,length\nqa,4096\n# short ones, for once\nsum,300\nc,7\n",
        "sep=;\nname;tokens\nC#;4 096\nb;300\nc;7\n",
        "```json\n// lengths\n[4096, 300, 7]\n```\n",
        "# lengths, in tokens\n4096,300,7\n",
        "4096\n300\n7\n".encode("utf-16"),
        gzip.compress(b"\xef\xbb\xbf4096\n300\n7\n", mtime=0),
    ],
)
def test_one_batch_reads_the_same_however_it_was_saved(content):
    assert from_file(content) == [[4096, 300, 7]]


def test_a_comment_is_no_header_for_having_a_word_a_column():
    assert from_file("# sequence lengths\n4096 4096\n1000 7192") == [[4096, 4096], [1000, 7192]]


@pytest.mark.slow
@given(BATCHES)
def test_many_batches_read_the_same_as_json_as_lines_and_as_a_table(batches):
    table = "".join(f"{at},{length}\n" for at, batch in enumerate(batches) for length in batch)
    assert from_file(json.dumps(batches, indent=1)) == batches
    assert from_file("\n".join(map(str, batches))) == batches
    assert from_file(f"batch,length\n{table}") == batches
    records = [{"batch": at, "length": n} for at, batch in enumerate(batches) for n in batch]
    assert from_file(json.dumps(records)) == batches


@given(st.text('0123456789,;.\n\t -e[]{}"#ab:', max_size=30))
def test_any_text_gives_lengths_or_a_complaint_about_documents(text):
    try:
        assert all(min(batch) > 0 for batch in from_file(text))
    except UsageError as error:
        assert str(error).startswith(("documents: ", "tokens: "))


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "no tokens"),
        ("length\n", "no tokens"),
        ("4096\n-3\n", "line 2 has '-3'"),
        ("4096\n12.5\n", "line 2 has '12.5'"),
        ("4,096\n300\n", "'4,096' could be one length or several"),
        ("12.345\n300\n", "thousands"),
        ("length\n4,096\n", "line 2 has '096'"),
        ("length\n4,196\n", "looks like a table"),
        ("id,length\n1,4,096\n", "line 2 has more cells"),
        ("id,length\n1\n", "line 2 has ''"),
        ("id,length\n1,4K\n", "line 2 has '4K'"),
        ("0,4096\n1,300\n2,7\n", "looks like a table"),
        ("# batch,length\n1,4096\n1,300\n2,7\n", "looks like a table"),
        ("length,count\n4096,12\n300,7\n", "histogram"),
        ('{"length": 4096, "count": 12}\n{"length": 300, "count": 7}\n', "histogram"),
        ("# length,batch\n4096,0\n300,0\n7,1\n", "looks like a table"),
        ("name,length\na,4096\nb,300\nTotal,4396\n", "'Total'"),
        ("name,length\nTotal,4396\na,4096\nb,300\n", "'Total'"),
        ("name,length\na,4096\nSubtotal,40\nb,300\n", "'Subtotal'"),
        ("name,length\na,4096\nb,300\nSum,5000\n", "'Sum'"),
        ("# length counts\n512 120\n1024 40\n", "looks like a table"),
        ("# doc length\n17 512\n52 1024\n", "looks like a table"),
        ('name,length\n# Intro,"4,096"\nb,300\n', "line 2 .*comment"),
        ("name,length\na,4096\n# old,9\n", "line 3 .*comment"),
        ("0 300 4396 4396", "cu_seqlens"),
        (b"PAR1\x15\x04\x15\x10\x00", "not text"),
        ("id,size\n1,4096\n", "line 1 is 'id,size'.*`length`"),
        ("4096\n#DIV/0!\n", "line 2 has '#DIV/0!'"),
        ("batch,length\n,4096\n", "line 2 has ''"),
        ("[[4096, 300], [7],]", "JSON"),
        ("4,096", "line 1 has '096'"),
        ("0 300 4396 8192", "cu_seqlens"),
        ('{"a": 1}', "length"),
        ("[1, null]", "one list of lengths"),
        (b"\x1f\x8b broken", "cannot read"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(content, complaint):
    with pytest.raises(UsageError, match=f"^documents: .*{complaint}"):
        from_file(content)


def test_a_folder_named_like_a_length_stays_a_folder_in_the_record():
    Path("2024").mkdir()
    Path("2024/a.txt").write_text("1 2\n3000 4\n")
    assert lengths(documents=list(Study(documents="2024").documents)) == [[1, 2], [3000, 4]]


def test_arrays_and_several_files_are_batches_too():
    np.save("a.npy", [[500, 12, 0], [7, 8, 9]])
    Path("b.txt").write_text("1 2\n3000 4\n")
    assert lengths(documents="a.npy,b.txt") == [[500, 12], [7, 8, 9], [1, 2], [3000, 4]]
    assert lengths(documents="*.npy", batches=1) == [[500, 12]]
    np.save("column.npy", [[500], [12]])
    assert lengths(documents="column.npy") == [[500, 12]]


@pytest.mark.parametrize(
    ("parameter", "name", "shape", "complaint"),
    [
        ("documents", "big.npy", (MAX_DOCUMENTS + 1,), "16,777,216"),
        ("block_mask", "big.npy", (16_385, 16_385), "268,435,456"),
        ("documents", "big.txt", (MAX_CHARACTERS,), "over 64 MiB"),
    ],
)
def test_a_file_past_its_limit_is_refused_unparsed(parameter, name, shape, complaint):
    np.lib.format.open_memmap(name, "w+", np.int8, shape)  # a sparse file
    with pytest.raises(UsageError, match=f"^{parameter}: {name}.* {complaint}"):
        Study(**{parameter: name})


@pytest.mark.parametrize("kept", [0, 60, 130])
def test_an_array_that_is_cut_short_is_refused(kept):
    np.save("a.npy", [500, 12])
    os.truncate("a.npy", kept)
    with pytest.raises(UsageError, match=r"a\.npy: .*np\.save"):
        Study(documents="a.npy")


def test_typed_lengths_are_one_sequence_until_tokens_packs_them():
    assert lengths(documents="3K,500") == [[3072, 500]]
    assert lengths(documents=[3072, 500], tokens="2K") == [[2048], [1024, 500]]


@given(st.lists(st.integers(1, 50), min_size=1, max_size=20), st.integers(1, 60))
def test_packing_keeps_every_token_and_every_boundary(documents, tokens):
    packed = list(pack(np.array(documents), tokens))
    assert {batch.sum() for batch in packed[:-1]} <= {tokens}
    cuts = {*np.cumsum(documents), *range(tokens, sum(documents), tokens)}
    assert np.cumsum(np.concatenate(packed)).tolist() == sorted(cuts)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_drawn_documents_fill_the_sequence_have_their_mean_and_follow_the_seed(distribution):
    drawn = draw(np.random.RandomState(0), distribution, 1000, 10**8)
    assert (drawn.sum(), drawn.mean()) == (10**8, pytest.approx(1000, rel=0.1))
    first, again, other = (lengths(documents=distribution, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert len(first) == 16


@pytest.mark.parametrize(
    ("parameters", "work"),
    [
        ({"mask": "causal"}, [1, 2, 3, 4]),
        ({"mask": "sliding-window", "window": 129}, [1, 2, 2, 2]),
        ({"mask": "prefix_lm", "prefix": 300}, [3, 3, 3, 4]),
        ({"mask": "prefix_lm", "prefix": 300, "documents": "128,384"}, [1, 3, 3, 3]),
    ],
)
def test_each_kind_of_mask_has_its_shape(parameters, work):
    (mask,) = masks_of(Study(tokens=512, **parameters))
    assert mask.work.tolist() == work


def test_a_block_mask_is_read_from_text_json_or_an_array():
    matrix = [[1, 0, 1], [0, 1, 0], [1, 1, 1]]
    np.save("m.npy", np.array(matrix, bool))
    np.savetxt("m.txt", matrix)
    Path("m.csv").write_text("1,0,1\n0,1,0\n1,1,1\n")
    Path("m.json").write_text(json.dumps(matrix))
    assert [mask.work.tolist() for mask in masks_of(Study(block_mask="m.*"))] == [[2, 1, 3]] * 4


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"documents": "lognormel"}, "Did you mean 'lognormal'"),
        ({"documents": "absent.txt"}, "no file found"),
        ({"documents": "300,-5"}, "'-5' is not a number of tokens"),
        ({"documents": "300", "mask": "causal"}, "documents: .*mask=causal"),
        ({"tokens": "1G"}, "tokens: .* the limit"),
        ({"tokens": "64M", "mean_length": 2}, "mean_length: .* the limit"),
        ({"documents": "100M", "tokens": 128}, "batches: .* 819,200"),
        ({"block_mask": "rackbook.toml"}, "block_mask: rackbook.toml: .*square"),
        ({"plans": "zigzag"}, "Choose from"),
        ({"plans": "absent.py:mine"}, "no file found"),
    ],
)
def test_a_bad_parameter_is_refused_before_a_kernel_starts(parameters, complaint):
    with pytest.raises(UsageError, match=complaint):
        Study(**parameters)
