import pytest


@pytest.fixture
def evaluated_experts(device, monkeypatch):
    """On the CPU, NumPy evaluates each kernel's IR, which spares its compile."""
    from gemmc.frontend.nn import experts_interface, mixture

    if device == "cpu":
        monkeypatch.setattr(mixture, "_layer", mixture._layer.reference)
        monkeypatch.setattr(experts_interface, "projection", mixture.projection.reference)
