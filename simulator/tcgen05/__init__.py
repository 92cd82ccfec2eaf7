"""The state behind the tcgen05 instructions, which drive the tensor cores of sm_100."""
