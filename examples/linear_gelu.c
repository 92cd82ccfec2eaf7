/* Runs gelu(x @ w.T + bias) with nothing but the CUDA driver, and checks it on the CPU.

     gemm-opt examples/linear_gelu.mlir --target=sm_90a --emit=c -o linear_gelu.h
     cc examples/linear_gelu.c -I. -I/usr/local/cuda/include -lcuda -lm -o linear_gelu
     ./linear_gelu 512 384 256
*/
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "linear_gelu.h"

typedef uint16_t bf16;

static void check(gemmc_status status) {
  if (status.code == CUDA_SUCCESS) return;
  fprintf(stderr, "error: %s (CUresult %d)\n", status.message, (int)status.code);
  exit(1);
}

#define DRIVER(call) check((gemmc_status){call, #call " failed"})

static float widened(bf16 value) {
  const uint32_t bits = (uint32_t)value << 16;
  float result;
  memcpy(&result, &bits, sizeof result);
  return result;
}

/* Values of either sign, from 1/8 to 1/2 in size, on the host and on the device. */
static bf16 *random_array(int64_t count, CUdeviceptr *device) {
  bf16 *host = malloc((size_t)count * sizeof *host);
  if (!host) check((gemmc_status){CUDA_ERROR_OUT_OF_MEMORY, "malloc failed"});
  for (int64_t i = 0; i < count; ++i) host[i] = (bf16)(0x3E00 | (rand() & 0xFF) | (rand() & 1) << 15);
  DRIVER(cuMemAlloc(device, (size_t)count * sizeof *host));
  DRIVER(cuMemcpyHtoD(*device, host, (size_t)count * sizeof *host));
  return host;
}

int main(int argc, char **argv) {
  const int64_t m = argc == 4 ? atoi(argv[1]) : 0, n = m ? atoi(argv[2]) : 0, k = m ? atoi(argv[3]) : 0;
  if (m <= 0 || n <= 0 || k <= 0) {
    fprintf(stderr, "usage: linear_gelu M N K\n");
    return 1;
  }
  CUdevice device;
  CUcontext context;
  DRIVER(cuInit(0));
  DRIVER(cuDeviceGet(&device, 0));
  DRIVER(cuDevicePrimaryCtxRetain(&context, device));
  DRIVER(cuCtxPushCurrent(context));

  CUdeviceptr x_at, w_at, bias_at, y_at;
  bf16 *x = random_array(m * k, &x_at), *w = random_array(n * k, &w_at);
  bf16 *bias = random_array(n, &bias_at), *y = random_array(m * n, &y_at);

  gemmc_kernel kernel;
  CUstream stream = NULL;
  check(gemmc_linear_gelu_load(&kernel, 0));
  check(gemmc_linear_gelu_launch(&kernel, gemmc_matrix(x_at, m, k), gemmc_matrix(w_at, n, k),
                                 gemmc_vector(bias_at, n), gemmc_matrix(y_at, m, n), NULL, stream));
  DRIVER(cuStreamSynchronize(stream));
  DRIVER(cuMemcpyDtoH(y, y_at, (size_t)(m * n) * sizeof *y));
  gemmc_unload(&kernel);

  long wrong = 0;
  for (int64_t i = 0; i < m * n; ++i) {
    double h = widened(bias[i % n]);
    for (int64_t j = 0; j < k; ++j) h += (double)widened(x[i / n * k + j]) * widened(w[i % n * k + j]);
    const double gelu = h / 2 * (1 + tanh(0.7978845608 * (h + 0.044715 * h * h * h)));
    wrong += !(fabs(widened(y[i]) - gelu) <= 0.01 * (1 + fabs(h)));
  }
  printf("%ld of %ld elements are wrong: %s\n", wrong, (long)(m * n), wrong ? "FAIL" : "PASS");
  free(x), free(w), free(bias), free(y);
  return wrong != 0;
}
