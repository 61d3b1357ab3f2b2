import pytest
from hypothesis import given
from hypothesis import strategies as st

from rackbook.errors import UsageError
from rackbook.suite import catalog, settings
from rackbook.suite.points import points
from support import write_notebook

CLEAN = "collectives: [all_reduce, alltoall]\nmax_bytes: 8G\nenv:\n  NCCL_ALGO: Ring\n"


def plan(*values, sweeps=(), file=None, preset="quick", names=("collectives",)):
    typed = [*settings.from_file(file)] if file else []
    typed += [*settings.from_options(values), *settings.from_options(sweeps, swept=True)]
    return points(catalog.select(names), typed, preset)


@pytest.fixture
def from_text(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return plan(file=tmp_path / "p.yaml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "---\ncollectives: AllReduce, all-to-all\nmax_bytes: 8 GiB #\nenv: NCCL_ALGO=Ring\n---\n",
        "Collectives:\n- all_reduce_perf\n- ALLTOALL\nmax-bytes:\xa0“8g”\nNCCL_ALGO: 'Ring'",
    ],
)
def test_a_file_as_people_type_it_reads_as_a_clean_one(from_text, text, encoding):
    (clean,) = from_text(CLEAN)
    assert clean.parameters["max_bytes"] == 2**33
    assert from_text(text, encoding) == [clean]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nmax_byte: 8M", "line 2: collectives has no parameter 'max_byte'. Did you mean"),
        ("seed: 1\n\nmax_bytes: 8X", "line 3: max_bytes: '8X' is not a size"),
        ("seed: 1\nseed: 2", "line 2: seed is given twice"),
        ("max_bytes: 1M\nmax-bytes: 2M", "line 2: max-bytes is given twice"),
        ("env:\n\tA: 1", "line 2: .*not tabs"),
        ("seed: 1\nmax_bytes=8M\nwarmup: 1", "line 2"),
        ("max_bytes:8M", "line 1: .*space after the colon"),
        ("seed: 1\niterations:", "line 2: iterations: "),
        ("seed: 1\nNCCL_ALGO: [a, b]", "line 2: .*needs one value"),
        ("seed: 1\n---\nseed: 2", "line 3: a second document"),
        ("seed: 1\n\x00", "line 2: this is not text"),
        ("", "is empty"),
        ("sizes: &a [*a]", "contains itself"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(from_text, text, message):
    with pytest.raises(UsageError, match=message):
        from_text(text)


@given(st.text(":-[]{}&*!|>'\"#, \n\tseed1Kv"))
def test_any_file_is_read_or_refused_plainly(from_text, text):
    try:
        assert from_text(text)
    except UsageError as error:
        assert "p.yaml" in str(error)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("collectives=all_reduc", "Did you mean 'all_reduce'"),
        ("device=gpu", "cpu"),
        ("launches=0", "out of range"),
        ("iterations=ten", "whole number"),
        ("min_bytes=1G", "below min_bytes"),
        ("logs=absent.log", "no file found"),
        ("engine=nccl_tests", "where its binaries are"),
        ("env=HF_TOKEN=x", "looks like a secret"),
        ("max_bytes", "KEY=VALUE"),
    ],
)
def test_a_bad_value_is_refused_with_a_remedy(value, message):
    with pytest.raises(UsageError, match=message):
        plan(value)


def test_the_full_preset_is_overridden_by_the_file_and_then_the_command_line(tmp_path):
    (tmp_path / "p.yaml").write_text("seed: 5\nlaunches: 7")
    (point,) = plan("seed=6", file=tmp_path / "p.yaml", preset="full")
    names = ["min_bytes", "max_bytes", "warmup", "iterations", "launches", "seed"]
    assert [point.parameters[name] for name in names] == [1024, 2**33, 5, 100, 7, 6]


def test_a_parameter_goes_to_the_notebooks_that_have_it(tmp_path):
    write_notebook(tmp_path / "own.ipynb", parameters="seed = 0\njob = ''")
    ours, *_, own = plan("seed=3", "job=12345_7", "factor=9", names=["all", "own.ipynb"])
    assert (ours.parameters["seed"], ours.parameters["factor"]) == (3, 9)
    assert own.parameters == {"seed": 3, "job": "12345_7"}


def test_repeated_variables_files_and_sweeps_add_up(tmp_path):
    for name in "ab":
        (tmp_path / name).touch()
    values = ["env=A=1", "env=B=2", "logs=a", "logs=b", "warmup=1", "warmup=3"]
    first, *others = plan(*values, sweeps=["seed=1,2", "seed=3"])
    assert [first.parameters[name] for name in ("env", "logs", "warmup")] == [
        {"A": "1", "B": "2"},
        ["a", "b"],
        3,
    ]
    assert len(others) == 2


def test_an_annotated_default_reaches_the_kernel_converted(tmp_path):
    write_notebook(tmp_path / "own.ipynb", parameters="size: Size = '8M'")
    (point,) = plan(names=["own.ipynb"])
    assert (point.parameters, point.given) == ({"size": 8 << 20}, ["size"])


def test_a_sweep_is_the_product_of_its_values():
    swept = plan(sweeps=["max_bytes=1M,2M", "NCCL_ALGO=Ring,Tree,../x"])
    assert len({point.name for point in swept}) == 6
    assert swept[1].name == "collectives-max_bytes=1M-NCCL_ALGO=Tree"
    assert swept[1].parameters["env"] == {"NCCL_ALGO": "Tree"}
    assert "/" not in swept[2].name


def test_values_that_hold_commas_are_swept_from_a_file(from_text):
    swept = from_text("sweep:\n  sizes:\n    - 1K,2K\n    - [4K]")
    assert [point.parameters["sizes"] for point in swept] == [[1024, 2048], [4096]]


def test_a_sweep_past_the_limit_is_refused():
    values = ",".join(map(str, range(1, 100)))
    with pytest.raises(UsageError, match="9,801 points"):
        plan(sweeps=[f"seed={values}", f"warmup={values}"])


def test_lists_of_ones_own_notebook_are_converted_however_their_default_is_written(tmp_path):
    cell = 'blocks: list[rackbook.Size] = ["4K", "1M"]\nsizes = [10**3]'
    write_notebook(tmp_path / "own.ipynb", parameters=cell)
    (point,) = plan("sizes=1,2", names=["own.ipynb"])
    assert point.parameters == {"blocks": [4096, 1 << 20], "sizes": [1, 2]}
    assert "blocks" in point.given
    assert plan("sizes=None", names=["own.ipynb"])[0].parameters["sizes"] is None


def test_a_default_that_is_what_its_annotation_says_is_left_as_it_is(tmp_path):
    cell = 'case: tuple[int, str] = (4, "gemm")\ngpus: list = ["0"]\nnames: list[str] = ["1"]'
    write_notebook(tmp_path / "own.ipynb", parameters=cell)
    (point,) = plan(names=["own.ipynb"])
    assert point.parameters == {"case": [4, "gemm"], "gpus": ["0"], "names": ["1"]}


@pytest.mark.parametrize("kind", ["list[Size] | None", "tuple[Size, Size]", "tuple[Size, ...]"])
def test_a_default_of_sizes_is_converted_in_any_kind_of_list(tmp_path, kind):
    write_notebook(tmp_path / "own.ipynb", parameters=f'span: {kind} = ("1K", "1M")')
    assert list(plan(names=["own.ipynb"])[0].parameters["span"]) == [1024, 1 << 20]


@pytest.mark.parametrize(
    "value", ["[n for n in range(n)]", "[n] + [n for n in (7, 8)]", "(lambda n=n: n)()"]
)
def test_a_name_that_a_loop_or_function_takes_for_its_own_may_also_be_read(tmp_path, value):
    write_notebook(tmp_path / "own.ipynb", parameters=f"n = 4\nsizes = {value}")
    with pytest.raises(UsageError, match="sizes is computed from the default of n"):
        plan("n=8", names=["own.ipynb"])


def test_a_value_that_a_computed_parameter_would_not_follow_is_refused(tmp_path):
    write_notebook(
        tmp_path / "own.ipynb", parameters="size = 64\nn = size // 8\nms = [n for n in (1, 2)]"
    )
    with pytest.raises(UsageError, match="n is computed from the default of size"):
        plan(sweeps=["size=64,128"], names=["own.ipynb"])
    for harmless in (["size=64"], ["n=3"], ["size=128", "n=3"]):
        assert plan(*harmless, names=["own.ipynb"])


def test_a_preset_may_set_a_tuning_variable_but_no_unknown_parameter(tmp_path):
    presets = {"tuned": {"NCCL_ALGO": "Ring"}, "mistyped": {"sise": 2}}
    write_notebook(tmp_path / "own.ipynb", parameters="size = 1\nenv = {}", presets=presets)
    assert plan(preset="tuned", names=["own"])[0].parameters["env"] == {"NCCL_ALGO": "Ring"}
    with pytest.raises(UsageError, match=r"'sise'\. Did you mean 'size'"):
        plan(preset="mistyped", names=["own"])
