"""A weight that the graph dequantises is read as it is stored."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.tensors import assert_close, randn  # noqa: E402

from gemmc.frontend.torch_backend import op  # noqa: E402

N, K = 48, 128


@pytest.fixture
def types_read(monkeypatch):
    """The types of each kernel's arguments."""
    seen, check = [], op.check

    def noting(function, tensors, target):
        check(function, tensors, target)
        seen[:] = [str(dtype).removeprefix("torch.") for dtype, _ in tensors]

    monkeypatch.setattr(op, "check", noting)
    return seen


def in_groups(q, s, z, size):
    centred = q.view(N, -1, size).to(s.dtype) - z[..., : K // size].reshape(N, -1, 1).to(s.dtype)
    return (centred * s.view(N, -1, 1)).view(N, K)


def repeated(q, s, rows, columns):
    return (q.float() * s.repeat_interleave(rows, 0).repeat_interleave(columns, 1)).bfloat16()


WEIGHTS = {
    "groups": (lambda q, s, z: in_groups(q, s, z, 32), (N, 4), True),
    "blocks": (lambda q, s, z: repeated(q, s, 16, 64), (3, 2), True),
    "scales first": (lambda q, s, z: s * q.bfloat16(), (N, 1), True),
    "short groups": (lambda q, s, z: repeated(q, s, 1, 8), (N, 16), False),
    "tiled, not repeated": (lambda q, s, z: q.bfloat16() * s.repeat(1, 32), (N, 4), False),
    "a scale for each k": (lambda q, s, z: q.bfloat16() * s, (1, K), False),
    "integers that wrap": (lambda q, s, z: (q - z[:, :1]) * s, (N, 1), False),
    "zeros in other blocks": (lambda q, s, z: (q.bfloat16() - z[:1, :1]) * s, (N, 1), False),
}


@pytest.mark.parametrize("name", WEIGHTS)
def test_only_what_a_kernel_can_decode_is_looked_through(
    compiled, device, types_read, name, request
):
    weight, shape, is_decoded = WEIGHTS[name]
    if name != "groups":
        request.getfixturevalue("evaluated")

    def layer(x, q, s, z):
        return (x @ weight(q, s, z).T).clamp(min=0)

    q, z = (torch.randint(-128, 128, (N, k), dtype=torch.int8, device=device) for k in (K, 4))
    arguments = randn(5, K, device=device), q, randn(*shape, device=device), z
    assert_close(compiled(layer)(*arguments), layer(*arguments))
    assert ("int8" in types_read) == is_decoded


@pytest.mark.parametrize("scheme", ["fp8 rows", "fp8 groups", "int4 groups"])
@pytest.mark.usefixtures("evaluated")
def test_torchaos_layers(compiled, device, types_read, scheme):
    ao = pytest.importorskip("torchao.quantization")
    unchanged = {"set_inductor_config": False}
    config = {
        "fp8 rows": ao.Float8WeightOnlyConfig(**unchanged),
        "fp8 groups": ao.Float8WeightOnlyConfig(granularity=ao.PerGroup(32), **unchanged),
        "int4 groups": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
    }[scheme]
    model = torch.nn.Sequential(torch.nn.Linear(K, N), torch.nn.ReLU()).to(device, torch.bfloat16)
    ao.quantize_(model, config)
    with torch.no_grad():
        assert_close(compiled(model)(x := randn(5, K, device=device)), model(x))
    assert ("float8_e4m3fn" if "fp8" in scheme else "int8") in types_read
