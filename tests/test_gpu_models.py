import pytest

from rackbook.inputs.gpu_models import MODELS, find_model


@pytest.mark.parametrize(
    ("reported", "model"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("h100", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA A100-SXM4-40GB", "A100 40 GB"),
        ("NVIDIA A100-PCIE-40GB", "A100 40 GB PCIe"),
        ("NVIDIA A100 80GB PCIe", "A100 80 GB PCIe"),
        ("NVIDIA GB200", "GB200"),
        ("NVIDIA B200", "B200"),
        ("AMD Instinct MI300X", "MI300X"),
        *((model.name, model.name) for model in MODELS),
    ],
)
def test_a_driver_s_name_finds_its_model(reported, model):
    assert find_model(reported).name == model


@pytest.mark.parametrize(
    "reported",
    ["NVIDIA H100 NVL", "NVIDIA GH200 480GB", "RTX A1000", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", ""],
)
def test_a_similar_name_does_not_borrow_another_model_s_values(reported):
    assert find_model(reported) is None
