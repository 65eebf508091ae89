// The grouped FP8 products, on Hopper's tensor cores.
//
// A block stays on its SM for all its tiles. One warp loads them, 128 in depth at a time, into a
// ring of stages, and two warpgroups multiply 64 rows each. Where a pair of blocks needs the same
// rows of `b`, each loads half of them for both. Every result has one owner and one order of
// summation.

#include <algorithm>

#include "kernels/cuda/driver.h"
#include "kernels/cuda/grouped.h"
#include "kernels/cuda/grouped_stages.cuh"

namespace fp8d::cuda {
namespace {

using namespace hopper;  // NOLINT(google-build-using-namespace)

struct Arguments {
  CUtensorMap a;
  CUtensorMap b;
  CUtensorMap output;
  ProductSchedule schedule;
  const float* a_scale_inv;
  const float* b_scale_inv;
  // The result's rows, where they are an expert's, and its columns, in units of 128.
  int tiles_down;
  int tiles_across;
  GroupedProduct product;
  DType output_dtype;
};

// The second half of the last tile across may lie outside the result.
FP8D_DEVICE int AcrossOf(const Arguments& args, const ProductTile& tile, int half) {
  return min(tile.across + half, args.tiles_across - 1);
}

template <Summing kSumming>
FP8D_DEVICE TileNote NoteOf(const Arguments& args, const ProductTile& tile) {
  TileNote note{tile.steps, tile.rows, {tile.across * kBand, tile.down * kBand, 0}, 1};
  if (args.product == GroupedProduct::kGradWeight) note.output.z = tile.expert;
  if (tile.steps <= 0) return note;
  if constexpr (kSumming == Summing::kStripsByTiles) {
    const bool is_transposed = args.product != GroupedProduct::kOutput;
    note.b_scale_step = is_transposed ? args.tiles_across : 1;
    for (int half = 0; half < 2; ++half) {
      note.b_scales[half] = tile.first_band * args.tiles_across +
                            AcrossOf(args, tile, half) * (is_transposed ? 1 : tile.steps);
      note.first_b_scales[half] = args.b_scale_inv[note.b_scales[half]];
    }
  } else if constexpr (kSumming != Summing::kStripsByStrips) {
    note.factor = args.a_scale_inv[tile.expert] * args.b_scale_inv[tile.expert];
  }
  return note;
}

template <typename Memory>
FP8D_DEVICE void LoadStep(const Arguments& args, const ProductTile& tile, int step, Memory& shared,
                          uint32_t stage) {
  Barrier& full = shared.full[stage];
  const int band = tile.first_band + step;
  const bool of_weights = args.product == GroupedProduct::kGradWeight;
  full.ArriveAndExpect(Memory::kStageBytes);
  LoadBox(AddressOf(shared.boxes[stage][0]), args.a,
          of_weights ? int3{0, tile.down * kBand, band} : int3{step * kBand, tile.down * kBand, 0},
          full);
  const auto load_b = [&](auto load, int half) {
    const int row = (tile.across + half) * kBand;
    load(AddressOf(shared.boxes[stage][1 + half]), args.b,
         args.product == GroupedProduct::kOutput ? int3{step * kBand, row, tile.expert}
                                                 : int3{0, row, band},
         full);
  };
  if (tile.shares_b) {
    load_b(LoadBoxForPair, static_cast<int>(blockIdx.x % 2));
  } else {
    load_b(LoadBox, 0);
    load_b(LoadBox, 1);
  }
#pragma unroll
  for (int i = 0; i < Memory::kStrips; ++i) {
    const int64_t of_a =
        of_weights ? band * args.tiles_down + tile.down : tile.down * tile.steps + step;
    const int64_t of_b = band * args.tiles_across + AcrossOf(args, tile, i - 1);
    LoadBytes(AddressOf(shared.strips[stage][i]),
              i == 0 ? args.a_scale_inv + of_a * kBand : args.b_scale_inv + of_b * kBand,
              kBand * sizeof(float), full);
  }
}

// The lanes look up 32 tiles at once, and then take turns to load them. A tile with no steps, and
// the end, take a stage that holds only the note.
template <Summing kSumming, typename Memory>
FP8D_DEVICE void LoadTiles(const Arguments& args, Memory& shared) {
  const auto lane = static_cast<int>(threadIdx.x % kWarp);
  Ring<Memory::kStages> ring{.parity = 1};
  for (uint32_t round = lane;; round += kWarp) {
    const ProductTile tile = args.schedule.At(round);
    const TileNote note = NoteOf<kSumming>(args, tile);
    for (int turn = 0; turn < kWarp; ++turn) {
      for (int step = 0; lane == turn && step < max(tile.steps, 1); ++step, ring = ring.Next()) {
        shared.empty[ring.stage].Wait(ring.parity);
        if (step == 0) shared.notes[ring.stage] = note;
        if (tile.steps > 0) {
          LoadStep(args, tile, step, shared, ring.stage);
        } else {
          shared.full[ring.stage].ArriveAndExpect(0);
        }
      }
      ring = {__shfl_sync(kAllLanes, ring.stage, turn), __shfl_sync(kAllLanes, ring.parity, turn)};
      if (__shfl_sync(kAllLanes, tile.steps, turn) < 0) return;
    }
  }
}

// Writes a warp's 16 rows, through its own boxes, so that no warp waits for another.
template <DType kType, int kBoxes>
FP8D_DEVICE void StoreRows(const float (&sums)[kSums], float factor, const CUtensorMap& map,
                           int3 at, uint8_t (&boxes)[kBoxes][kWarpRows * kBand]) {
  constexpr int kBoxCols = kBand / SizeOf(kType);
  const uint32_t lane = threadIdx.x % kWarp;
  // The 128-byte swizzle moves each piece of 16 bytes.
  const auto place = [](uint32_t row, uint32_t piece) {
    return row * kBand + (piece ^ row % 8) * 16;
  };
#pragma unroll
  for (int box = 0; box < kProductCols / kBoxCols; ++box) {
    uint8_t* memory = boxes[box % kBoxes];
    const auto value = [&](int i) { return sums[box * kBoxCols / 2 + i] * factor; };
    if (lane == 0) AwaitStores<kBoxes - 1>();
    __syncwarp();
    if constexpr (kType == DType::kFp32) {
#pragma unroll
      for (int i = 0; i < kBoxCols / 2; i += 2) {
        const uint32_t piece = place(lane / 4 + i % 4 * 4, i / 4 * 2 + lane % 4 / 2);
        *reinterpret_cast<float2*>(memory + piece + lane % 2 * 8) = {value(i), value(i + 1)};
      }
    } else {
#pragma unroll
      for (int i = 0; i < kBoxCols / 2; i += 8) {
        StoreMatrices(AddressOf(memory) + place(lane % 16, i / 4 + lane / 16),
                      Generate<kType>([&](int j) { return value(i + j); }).words);
      }
    }
    PublishToCopies();
    __syncwarp();
    if (lane == 0) StoreBox(AddressOf(memory), map, {at.x + box * kBoxCols, at.y, at.z});
  }
}

template <Summing kSumming, Format kFormat, typename Memory>
FP8D_DEVICE void MultiplyTiles(const Arguments& args, Memory& shared, int warp) {
  StageReader<kFormat, Memory> reader(shared, warp);
  while (true) {
    const TileNote note = reader.AwaitNote();
    if (note.steps < 0) break;
    float sums[kSums];
    Clear(sums);
    if (note.steps == 0 || warp / 4 * kBand / 2 >= note.rows) {
      reader.Skip(max(note.steps, 1));
    } else if constexpr (kSumming == Summing::kFast) {
      reader.SumFast(sums, note.steps);
    } else if constexpr (kSumming == Summing::kPromoted) {
      reader.SumPromoted(sums, note.steps);
    } else {
      reader.SumScaled(sums, note, args.b_scale_inv);
    }
    if (warp * kWarpRows >= note.rows) continue;
    const int3 at = {note.output.x, note.output.y + warp * kWarpRows, note.output.z};
    if (args.output_dtype == DType::kBf16) {
      StoreRows<DType::kBf16>(sums, note.factor, args.output, at, shared.output[warp]);
    } else if (args.output_dtype == DType::kFp16) {
      StoreRows<DType::kFp16>(sums, note.factor, args.output, at, shared.output[warp]);
    } else {
      StoreRows<DType::kFp32>(sums, note.factor, args.output, at, shared.output[warp]);
    }
  }
  AwaitStores<0>();
}

template <Summing kSumming, Format kFormat>
__global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(kThreads, 1)
    GroupedMatmul(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared<kSumming>*>(memory);
  if (threadIdx.x < shared.kStages) {
    shared.full[threadIdx.x].Init(1);
    shared.empty[threadIdx.x].Init(2 * kMathWarps);
    PublishBarriers();
  }
  SyncCluster();
  // Neither block ends while the other may still arrive at its barriers.
  if (const int warp = Uniform(static_cast<int>(threadIdx.x / kWarp)); warp >= kMathWarps) {
    GiveUpRegisters<40>();
    if (warp == kMathWarps) LoadTiles<kSumming>(args, shared);
    SyncCluster();
  } else {
    TakeRegisters<232>();
    MultiplyTiles<kSumming, kFormat>(args, shared, warp);
    SyncCluster();
  }
}

// Of a contiguous [planes, rows, cols], in boxes of `box_rows` rows and 128 bytes.
struct TensorShape {
  int64_t planes;
  int64_t rows;
  int64_t cols;
};

bool Encode(CUtensorMap& map, const void* data, DType dtype, TensorShape shape, uint32_t box_rows) {
  const uint32_t size = SizeOf(dtype);
  const auto [planes, rows, cols] = shape;
  const uint64_t sizes[] = {static_cast<uint64_t>(cols), static_cast<uint64_t>(rows),
                            static_cast<uint64_t>(planes)};
  const uint64_t strides[] = {sizes[0] * size, sizes[0] * sizes[1] * size};
  const uint32_t box[] = {kBand / size, box_rows, 1};
  const uint32_t steps[] = {1, 1, 1};
  const CUtensorMapDataType type = size == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                   : size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                               : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  return Cu().cuTensorMapEncodeTiled(&map, type, 3, const_cast<void*>(data), sizes, strides, box,
                                     steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                     CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

template <Summing kSumming, Format kFormat = Format::kE4M3>
cudaError_t Launch(const Arguments& args, cudaStream_t stream) {
  const auto kernel = GroupedMatmul<kSumming, kFormat>;
  constexpr int kBytes = sizeof(Shared<kSumming>);
  static_assert(kBytes <= 227 << 10);
  int device = 0;
  int sms = 0;
  cudaError_t error = cudaGetDevice(&device);
  if (error == cudaSuccess)
    error = cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device);
  if (error == cudaSuccess) {
    error = cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  }
  if (error != cudaSuccess) return error;
  const int64_t pairs = std::min<int64_t>(sms / 2, args.schedule.max_pairs());
  return LaunchKernel(kernel, 2 * pairs, kThreads, args, stream, kBytes);
}

}  // namespace

cudaError_t LaunchGrouped(const GroupedMatmulJob& job, cudaStream_t stream) {
  const int64_t experts = job.routing.experts;
  const int64_t bands = job.routing.max_bands();
  const int64_t n = job.n;
  const int64_t k = job.k;
  // By product: `a`, `b` and the result.
  const TensorShape shapes[][3] = {
      {{1, bands * kBand, k}, {experts, n, k}, {1, bands * kBand, n}},
      {{1, bands * kBand, n}, {experts * CeilDiv(n, kBand), k, kBand}, {1, bands * kBand, k}},
      {{bands, n, kBand}, {bands, k, kBand}, {experts, n, k}}};
  const auto& [a, b, output] = shapes[static_cast<int>(job.product)];
  Arguments args{.schedule = ProductSchedule(job),
                 .a_scale_inv = job.a_scale_inv,
                 .b_scale_inv = job.b_scale_inv,
                 .tiles_down = static_cast<int>(CeilDiv(n, kBand)),
                 .tiles_across = static_cast<int>(CeilDiv(output.cols, kBand)),
                 .product = job.product,
                 .output_dtype = job.output_dtype};
  if (!Encode(args.a, job.a, DType::kE4M3, a, kBand) ||
      !Encode(args.b, job.b, DType::kE4M3, b, kBand) ||
      !Encode(args.output, job.output, job.output_dtype, output, kWarpRows)) {
    return cudaErrorInvalidValue;
  }
  using enum Summing;
  if (job.blockwise) {
    return job.product == GroupedProduct::kGradWeight ? Launch<kStripsByStrips>(args, stream)
                                                      : Launch<kStripsByTiles>(args, stream);
  }
  return WithFormat(job.a_format, [&](auto format) {
    return job.fast_accumulation ? Launch<kFast, format()>(args, stream)
                                 : Launch<kPromoted, format()>(args, stream);
  });
}

}  // namespace fp8d::cuda
