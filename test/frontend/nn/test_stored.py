"""A layer gives its maker's tensors back, and cuts them for tensor parallelism."""

import pytest

torch = pytest.importorskip("torch")

from support.arrays.makers import MAKERS, made  # noqa: E402
from support.arrays.tensors import assert_close  # noqa: E402

import gemmc  # noqa: E402
from gemmc.nn import Linear  # noqa: E402

pytestmark = pytest.mark.usefixtures("evaluated_layers")


def bits_of(tensors):
    return {
        name: (t.dtype, t.shape, t.reshape(-1).view(torch.uint8).numpy().tobytes())
        for name, t in tensors.items()
    }


@pytest.mark.parametrize("name", MAKERS)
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
