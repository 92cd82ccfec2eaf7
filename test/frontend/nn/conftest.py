import shutil

import pytest


@pytest.fixture
def evaluated_experts(device, monkeypatch):
    """On the CPU, NumPy evaluates each kernel's IR, which spares its compile."""
    from gemmc.frontend.nn import experts_interface, mixture

    if device == "cpu":
        monkeypatch.setattr(mixture, "_layer", mixture._layer.reference)
        monkeypatch.setattr(experts_interface, "projection", mixture.projection.reference)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    from support.arrays.models import quantized_checkpoint
    from support.arrays.pretrained import GPTQ, written_gptq

    folder = tmp_path_factory.mktemp("llama")
    return folder, quantized_checkpoint(folder, "Llama", GPTQ, written_gptq)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama[0], tmp_path / "copy")
