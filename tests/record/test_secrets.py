import pytest

from rackbook.record.provenance import tuning_variables
from rackbook.record.secrets import Secrets, is_secret
from support import everything_in, write_notebook

WORKER = """
def worker(rank):
    import os
    print(os.environ["HF_TOKEN"])
    rank.record(said=os.environ["HF_TOKEN"])
"""


@pytest.mark.parametrize("name", ["HF_TOKEN", "api_key", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD"])
def test_secrets_are_known_by_name(name):
    assert is_secret(name)


@pytest.mark.parametrize("name", ["NCCL_IB_PKEY", "input_tokens", "tokenizer", "key_length"])
def test_ordinary_names_are_not_secrets(name):
    assert not is_secret(name)


def test_only_tuning_variables_are_recorded():
    names = ["NCCL_ALGO", "FI_PROVIDER", "OMP_NUM_THREADS", "NCCL_AUTH_TOKEN", "HOME", "FILE"]
    assert set(tuning_variables(dict.fromkeys(names, "x"))) == set(names[:3])


def test_no_secret_reaches_a_run_folder(tmp_path, cli):
    write_notebook(
        tmp_path / "leaky.ipynb",
        WORKER,
        "import os, rackbook\nrun = rackbook.start('leaky')\nrun.launch(worker)",
        "run.add(rackbook.Finding('info', 'x', url))\nprint(url, api_key, dict(os.environ))",
        "raise RuntimeError(os.environ['HF_TOKEN'])",
        parameters="url = ''\napi_key = ''\nlaunches = 1",
    )
    url = "url=https://me:hush1@example.test/v1?key=hush2&page=1"
    arguments = ["run", "leaky", "--out", "o", "-p", url, "-p", "api_key=hush3"]
    command = cli(*arguments, env={"HF_TOKEN": "hf_hush4_abc"}).finish(1)
    assert "hush" not in command.output
    assert "example.test/v1" in (tmp_path / "o/leaky/result.json").read_text()
    assert "hush" not in everything_in(tmp_path / "o")


@pytest.mark.parametrize(
    "parameters",
    [
        {"key": "hush-hush-1", "api_key_env": "MY_SERVER"},
        {"key": "hush-hush-2", "headers": {"Authorization": "Bearer hush-hush-2"}},
        {"key": "hush-hush-2", "headers": "Authorization: Bearer hush-hush-2, X-Team: a"},
        {"api_key_env": "hush-hush-3"},
        {"body": {"auth": "hush-hush-4"}},
        {"body": {"auth": {"value": "hush-hush-5"}, "clientSecret": "hush"}},
        {"anything": "sk-proj-hushHUSH0123456789abcdef"},
    ],
)
def test_a_key_is_hidden_under_whatever_name_a_cell_gave_it(parameters, monkeypatch):
    monkeypatch.setenv("MY_SERVER", "hush-hush-1")
    assert "hush" not in str(Secrets(parameters).hide(parameters))


def test_a_variables_name_a_placeholder_key_and_a_models_name_are_no_secrets(monkeypatch):
    monkeypatch.setenv("MY_SERVER", "none")
    parameters = {"api_key_env": "MY_SERVER", "auth": "none", "model": "hf_llama3_8b_instruct_v2"}
    assert Secrets(parameters).hide(parameters) == parameters


def test_headers_and_a_url_without_its_scheme_are_secret_but_a_reference_is_not():
    parameters = {
        "headers": {"X-Team": "hush-hush-1", "Authorization": "Bearer ${KEY}"},
        "url": "me:hush2@host:8000/v1?code=hush3",
    }
    hidden = Secrets(parameters).hide(parameters)
    assert "hush" not in str(hidden)
    assert hidden["headers"]["Authorization"] == "Bearer ${KEY}"
    assert Secrets({"headers": "X-Team=hush"}).hide("X-Team=hush") == "[hidden]"


@pytest.mark.parametrize(
    "token",
    ["sk-hush-hush-1", "hushHUSH0123456789abcdef", "0e984725-c51c-4bf4-9960-e1c80e27aba0"],
)
@pytest.mark.parametrize("form", ["https://gate.test/{}/v1", "gate.test/v1?t={}&page=1"])
def test_a_token_is_known_by_its_look_where_a_url_does_not_name_it(token, form):
    hidden = Secrets({"url": [form.format(token)]}).hide(f"it said {form.format(token)}")
    assert hidden == f"it said {form.format('[hidden]')}"


@pytest.mark.parametrize(
    "url",
    [
        "https://a.test/openai/deployments/gpt-4o-mini-2024-07-18?api-version=2024-10-21",
        "http://node12345678901234567890:8000/Meta-Llama-3.1-405B-Instruct-FP8/v1",
        "https://me:${PASSWORD}@a.test/${TOKEN}/v1?key=${KEY}",
    ],
)
def test_names_and_variables_in_a_url_are_no_secrets(url):
    assert Secrets({"url": [url]}).hide(url) == url
