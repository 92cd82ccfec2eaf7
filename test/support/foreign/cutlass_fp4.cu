// CUTLASS's conversion of f32 to fp4, eight elements in each thread.

#include "cutlass/numeric_conversion.h"

using cutlass::Array, cutlass::float_e2m1_t;

extern "C" __global__ void narrow(const Array<float, 8> *values, Array<float_e2m1_t, 8> *codes) {
  codes[threadIdx.x] = cutlass::NumericArrayConverter<float_e2m1_t, float, 8>()(values[threadIdx.x]);
}
