// From tokens to rows, and back. Routing is a stable counting sort, so results repeat exactly: a
// warp counts each run of choices, one block adds the counts up, and the warps then place their
// rows.

#include "kernels/cuda/grouped.h"
#include "kernels/cuda/vec.cuh"

namespace fp8d::cuda {
namespace {

constexpr int kRunsPerBlock = 4;

// This warp's choices, and a counter for each expert.
struct ChoiceRun {
  FP8D_DEVICE explicit ChoiceRun(const RouteJob& job) {
    __shared__ int32_t shared[kRunsPerBlock][kMaxExperts];
    const int run = static_cast<int>(blockIdx.x * kRunsPerBlock + threadIdx.x / kWarp);
    const auto choices = static_cast<int32_t>(job.routing.choices());
    const int32_t length = (choices + RouteJob::kRuns - 1) / RouteJob::kRuns;
    first = run * length;
    end = min(first + length, choices);
    counters = shared[threadIdx.x / kWarp];
    counts = job.scratch + run * job.routing.experts;
  }

  int lane = static_cast<int>(threadIdx.x % kWarp);
  int32_t first;
  int32_t end;
  int32_t* counters;
  int32_t* counts;
};

// Leaves each choice's expert in place of its row. Another process may write to shared choices, so
// each is read once.
__global__ void CountChoices(const __grid_constant__ RouteJob job) {
  const ChoiceRun run(job);
  const int32_t experts = job.routing.experts;
  for (int e = run.lane; e < experts; e += kWarp) run.counters[e] = 0;
  __syncwarp();
#pragma unroll 4
  for (int32_t i = run.first + run.lane; i < run.end; i += kWarp) {
    const int64_t choice = __ldg(job.choices + i);
    const bool is_expert = choice >= 0 && choice < experts;
    job.routing.rows()[i] = is_expert           ? static_cast<int32_t>(choice)
                            : choice == experts ? kNoRow
                                                : kBadChoice;
    if (is_expert) atomicAdd(run.counters + choice, 1);
  }
  __syncwarp();
  for (int e = run.lane; e < experts; e += kWarp) run.counts[e] = run.counters[e];
}

// Replaces each of an expert's counts by the sum of those before it, and returns the total.
FP8D_DEVICE int32_t ScanRuns(int32_t* counts, int32_t stride) {
  constexpr int kAtOnce = 16;
  int32_t total = 0;
  for (int run = 0; run < RouteJob::kRuns; run += kAtOnce, counts += kAtOnce * stride) {
    int32_t some[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) some[i] = counts[i * stride];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      counts[i * stride] = total;
      total += some[i];
    }
  }
  return total;
}

// One block, with a thread for each expert.
__global__ void __launch_bounds__(kMaxExperts) PlaceExperts(const __grid_constant__ RouteJob job) {
  __shared__ int32_t sizes[kMaxExperts];
  const Routing& routing = job.routing;
  const auto expert = static_cast<int32_t>(threadIdx.x);
  Segment own{0, ScanRuns(job.scratch + expert, routing.experts)};
  sizes[expert] = own.rows;
  __syncthreads();
  int32_t rank = 0;
  int32_t used = 0;
  for (int32_t other = 0; other < routing.experts; ++other) {
    if (other == expert) own.first_band = used;
    used += Segment{0, sizes[other]}.bands();
    rank += sizes[other] > own.rows || (sizes[other] == own.rows && other < expert);
  }
  routing.segments()[expert] = own;
  routing.by_size()[rank] = expert;
  if (expert == 0) routing.segments()[routing.experts] = {used, 0};
  for (int32_t i = 0; i < own.bands(); ++i) {
    routing.bands()[own.first_band + i] = {expert, min(kBand, own.rows - i * kBand)};
  }
  for (int64_t band = used + expert; band < routing.max_bands(); band += routing.experts) {
    routing.bands()[band] = {};
  }
}

FP8D_DEVICE float ReadWide(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFp32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kBf16 ? Bf16ToFloat(bits) : Fp16ToFloat(bits);
}

__global__ void PlaceRows(const __grid_constant__ RouteJob job) {
  const ChoiceRun run(job);
  const Routing& routing = job.routing;
  for (int e = run.lane; e < routing.experts; e += kWarp) {
    run.counters[e] = routing.segments()[e].first_band * kBand + run.counts[e];
  }
  for (int32_t first = run.first; first < run.end; first += kWarp) {
    const int32_t i = first + run.lane;
    const int32_t expert = i < run.end ? routing.rows()[i] : kNoRow;
    const float weight = i < run.end ? ReadWide(job.weights, job.weights_dtype, i) : 0;
    __syncwarp();
    const uint32_t alike = __match_any_sync(kAllLanes, expert);
    const int before = __popc(alike & ((1U << run.lane) - 1));
    const int32_t row = expert >= 0 ? run.counters[expert] + before : 0;
    __syncwarp();
    if (expert < 0) continue;
    if (before == 0) run.counters[expert] = row + __popc(alike);
    routing.rows()[i] = row;
    routing.routes()[row] = {i / routing.top_k, weight};
  }
}

// A thread sums one vector of a token.
__global__ void Combine(const __grid_constant__ CombineJob job) {
  constexpr int kAtOnce = 4;
  const Routing& routing = job.routing;
  const int64_t index = (int64_t{blockIdx.x} * kBlockThreads + threadIdx.x) * kVec;
  const int64_t token = index / job.cols;
  if (token >= routing.tokens) return;
  const int64_t col = index - token * job.cols;
  const int32_t* rows = routing.rows() + token * routing.top_k;
  const CachePolicy policy = CachePolicy::For(false);
  Floats sums{};
  bool is_bad = false;
  for (int first = 0; first < routing.top_k; first += kAtOnce) {
    Vec<DType::kBf16> values[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int32_t row = first + j < routing.top_k ? __ldg(rows + first + j) : kNoRow;
      is_bad |= row == kBadChoice;
      values[j] =
          Load<DType::kBf16, true>(job.input, row * job.cols + col, row >= 0 ? kVec : 0, policy);
    }
#pragma unroll
    for (const auto& each : values) sums = Generate([&](int i) { return sums[i] + each[i]; });
  }
  const auto result = [&](int i) { return is_bad ? FloatOf(kMagnitudeMask) : sums[i]; };
  if (job.output_dtype == DType::kBf16) {
    Store(job.output, index, kVec, true, Generate<DType::kBf16>(result));
  } else if (job.output_dtype == DType::kFp16) {
    Store(job.output, index, kVec, true, Generate<DType::kFp16>(result));
  } else {
    Store(job.output, index, kVec, true, Generate(result));
  }
}

__global__ void SumRouterGradient(const __grid_constant__ RouterGradientJob job) {
  const int64_t choice = int64_t{blockIdx.x} * kBlockThreads + threadIdx.x;
  if (choice >= job.routing.choices()) return;
  const float sum = job.At(choice);
  if (job.output_dtype == DType::kFp32) {
    static_cast<float*>(job.output)[choice] = sum;
  } else {
    static_cast<uint16_t*>(job.output)[choice] =
        job.output_dtype == DType::kBf16 ? FloatToBf16(sum) : FloatToFp16(sum);
  }
}

}  // namespace

cudaError_t LaunchGrouped(const RouteJob& job, cudaStream_t stream) {
  constexpr int kBlocks = RouteJob::kRuns / kRunsPerBlock;
  cudaError_t error = LaunchKernel(CountChoices, kBlocks, kRunsPerBlock * kWarp, job, stream);
  if (error == cudaSuccess) error = LaunchKernel(PlaceExperts, 1, job.routing.experts, job, stream);
  if (error != cudaSuccess) return error;
  return LaunchKernel(PlaceRows, kBlocks, kRunsPerBlock * kWarp, job, stream);
}

cudaError_t LaunchGrouped(const CombineJob& job, cudaStream_t stream) {
  return LaunchKernel(Combine, CeilDiv(job.routing.tokens * job.cols, kBlockThreads * kVec),
                      kBlockThreads, job, stream);
}

cudaError_t LaunchGrouped(const RouterGradientJob& job, cudaStream_t stream) {
  return LaunchKernel(SumRouterGradient, CeilDiv(job.routing.choices(), kBlockThreads),
                      kBlockThreads, job, stream);
}

}  // namespace fp8d::cuda
