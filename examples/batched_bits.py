"""The Hamming distances between two sets of 1,000-bit codes, for each of a batch."""

import numpy as np

import gemmc

BITS = 1000


@gemmc.jit
def hamming(queries, keys):
    queries = gemmc.unpack(queries, "b1", count=BITS)
    keys = gemmc.unpack(keys, "b1", count=BITS)
    return gemmc.matmul(queries, keys.mT, op="xor_popc")


def pack(bits):
    """Lowest bits first. Rows padded to a multiple of 16 bytes load fastest."""
    return np.packbits(np.pad(bits, [(0, 0), (0, 0), (0, -BITS % 128)]), -1, bitorder="little")


random = np.random.default_rng(0)
queries, keys = random.random((3, 20, BITS)) < 0.5, random.random((3, 48, BITS)) < 0.5

distances = hamming(pack(queries), pack(keys))

np.testing.assert_array_equal(distances, (queries[:, :, None] != keys[:, None]).sum(-1))
print(f"{distances.dtype}{list(distances.shape)} matches NumPy")
