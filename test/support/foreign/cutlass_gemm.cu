// One of CUTLASS's kernels for C = A @ B.T, chosen by macros, and a way to get its launch.

#include <cstring>

#include "cutlass/cutlass.h"
#include "cute/tensor.hpp"
#include "cutlass/device_kernel.h"
#include "cutlass/epilogue/collective/collective_builder.hpp"
#include "cutlass/gemm/collective/collective_builder.hpp"
#include "cutlass/gemm/kernel/gemm_universal.hpp"
#include "cutlass/util/packed_stride.hpp"

using namespace cutlass;
using cute::Int;

using TileShape = cute::Shape<Int<TILE_M>, Int<TILE_N>, Int<TILE_K>>;
using ClusterShape = cute::Shape<Int<CLUSTER>, Int<1>, Int<1>>;
using Class = std::conditional_t<SCALED, arch::OpClassBlockScaledTensorOp, arch::OpClassTensorOp>;

using Epilogue = epilogue::collective::CollectiveBuilder<
    arch::ARCH, Class, TileShape, ClusterShape, epilogue::collective::EpilogueTileAuto, SUM, SUM, void,
    layout::RowMajor, 4, SUM, layout::RowMajor, 4,
    epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
using Stages = gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;
using Mainloop = gemm::collective::CollectiveBuilder<
    arch::ARCH, Class, A_TYPE, layout::RowMajor, A_ALIGNMENT, B_TYPE, layout::ColumnMajor, B_ALIGNMENT, SUM,
    TileShape, ClusterShape, Stages, gemm::collective::KernelScheduleAuto>::CollectiveOp;
// The default scheduler needs cluster launch control, which gemmc does not use.
using Chosen = gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                           gemm::StaticPersistentScheduler>;

template __global__ void cutlass::device_kernel<Chosen>(CUTLASS_GRID_CONSTANT const Chosen::Params);

// CUTLASS calls this in place of the driver's, and the caller of `prepare` does the encoding.
using Encode = void (*)(void *map, int type, int rank, void *address, const cuuint64_t *sizes,
                        const cuuint64_t *strides, const cuuint32_t *box, int swizzle);
static Encode encode;

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank,
                                void *address, const cuuint64_t *sizes, const cuuint64_t *strides,
                                const cuuint32_t *box, const cuuint32_t *, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  encode(map, type, rank, address, sizes, strides, box, swizzle);
  return CUDA_SUCCESS;
}

template <class T> static void point(T *&pointer, void *address) {
  pointer = static_cast<T *>(address);
}

// `arrays` are A, B, C and the scales of A and B. `launch` gets the grid's three sizes, the threads
// and the bytes of shared memory. The result is the size of the kernel's parameter.
extern "C" int prepare(void **arrays, int m, int n, int k, int multiprocessors, Encode encoder,
                       void *parameter, unsigned *launch) {
  encode = encoder;
  Chosen::Arguments arguments{gemm::GemmUniversalMode::kGemm, {m, n, k, 1}};
  point(arguments.mainloop.ptr_A, arrays[0]);
  point(arguments.mainloop.ptr_B, arrays[1]);
  point(arguments.epilogue.ptr_D, arrays[2]);
  arguments.mainloop.dA = make_cute_packed_stride(Chosen::StrideA{}, {m, k, 1});
  arguments.mainloop.dB = make_cute_packed_stride(Chosen::StrideB{}, {n, k, 1});
  arguments.epilogue.dD = make_cute_packed_stride(Chosen::StrideD{}, {m, n, 1});
#if SCALED
  using Scales = Mainloop::Sm1xxBlkScaledConfig;
  point(arguments.mainloop.ptr_SFA, arrays[3]);
  point(arguments.mainloop.ptr_SFB, arrays[4]);
  arguments.mainloop.layout_SFA = Scales::tile_atom_to_shape_SFA(arguments.problem_shape);
  arguments.mainloop.layout_SFB = Scales::tile_atom_to_shape_SFB(arguments.problem_shape);
#endif
  arguments.hw_info.sm_count = multiprocessors;
  arguments.scheduler.raster_order = decltype(arguments.scheduler.raster_order)::AlongM;

  Chosen::Params params = Chosen::to_underlying_arguments(arguments, nullptr);
  std::memcpy(parameter, &params, sizeof params);
  dim3 grid = Chosen::get_grid_shape(params);
  unsigned sizes[] = {grid.x, grid.y, grid.z, Chosen::get_block_shape().x, Chosen::SharedStorageSize};
  std::memcpy(launch, sizes, sizeof sizes);
  return sizeof params;
}
