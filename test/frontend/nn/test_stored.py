"""A layer gives its maker's tensors back, and cuts them for tensor parallelism."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.makers import MAKERS, compressed_tensors, made  # noqa: E402
from support.arrays.tensors import assert_close  # noqa: E402

import gemmc  # noqa: E402
from gemmc.nn import Linear  # noqa: E402


def bits_of(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.usefixtures("evaluated_layers")
def test_the_state_is_the_checkpoints_and_the_shards_make_the_whole(name, device):
    format, tensors, value, options = made(name)
    tensors["bias"] = torch.randn(len(value))
    layer = Linear(format, **options, **tensors).to(device)
    assert bits_of({k: t.cpu() for k, t in layer.state_dict().items()}) == bits_of(tensors)

    x = torch.randn(3, value.shape[1], dtype=torch.float16, device=device)
    wanted = (x.float().cpu() @ value.float().T + tensors["bias"]).to(x)
    assert_close(torch.cat([layer.shard(0, i, 2)(x) for i in range(2)], -1), wanted, 4e-3)
    if name.endswith(("reordered", "across-rows")):
        with pytest.raises(gemmc.Error, match=r"only along its outputs|multiples of 256"):
            layer.shard(1, 0, 2)
    else:
        parts = [layer.shard(1, i, 2)(half) for i, half in enumerate(x.chunk(2, -1))]
        assert_close(sum(parts), wanted, 4e-3)


def by_channel(preset, k):
    torch.manual_seed(0)
    return compressed_tensors(torch.randn(16, k), preset, strategy="channel", group_size=None)


@pytest.mark.parametrize(("preset", "k"), [("W4A16", 36), ("W8A16", 35), ("W4AFP8", 35)])
def test_a_row_may_end_within_a_word(preset, k, device):
    format, tensors, value, _ = by_channel(preset, k)
    layer = Linear(format, bits=int(preset[1]), **tensors).to(device)
    assert bits_of(layer.state_dict()) == bits_of(tensors)
    x = torch.randn(3, k, dtype=torch.float16)
    assert_close(layer.shard(0, 1, 2)(x.to(device)).cpu(), (x.float() @ value[8:].T).half(), 4e-3)


@pytest.mark.usefixtures("evaluated_layers")
def test_a_shard_too_short_to_tell_its_width_keeps_that_of_the_whole(device):
    format, tensors, value, _ = by_channel("W4A16", 32)
    part = Linear(format, **tensors).to(device).shard(1, 1, 2)
    assert_close(part(torch.eye(16).half().to(device)).cpu(), value[:, 16:].T.half(), 4e-3)
