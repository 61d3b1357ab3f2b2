"""The small model on CUDA. It needs transformers[serving], and the model in the cache."""

import json
import urllib.request

import pytest

from rackbook.serving.measuring import small_model

torch = pytest.importorskip("torch")
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]


def test_the_small_model_answers_from_a_gpu(tmp_path):
    try:
        small_model.fetch()
    except small_model.UnavailableError as error:
        pytest.skip(str(error))
    server = small_model.command(small_model.MODEL, small_model.choose_device("cuda"), 0)
    body = {"messages": [{"role": "user", "content": "Count to ten."}], "max_tokens": 4}
    with small_model.serving(server, tmp_path / "server.log", lambda: None) as url:
        request = urllib.request.Request(
            f"{url}/v1/chat/completions",
            json.dumps(body | {"model": small_model.MODEL}).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=300) as response:
            assert json.load(response)["usage"]["completion_tokens"] == 4
