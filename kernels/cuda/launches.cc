// The launches of all but casts.

#include <bit>
#include <utility>

#include "kernels/cuda/planning.h"

namespace fp8d::cuda {

std::vector<Launch<ConvertTask>> PlanLaunches(std::span<const ConvertJob> jobs) {
  std::vector<Launch<ConvertTask>> launches;
  for (ConvertJob job : jobs) {
    ScaledMatrix& input = job.input;
    if (input.layout.group.is_tensor() && !job.bias && input.col_stride == 1 &&
        input.row_stride == job.cols && job.output.pitch == job.cols) {
      job.cols *= std::exchange(job.rows, 1);
      input.row_stride = job.output.pitch = 0;
    }
    const int64_t chunks = CeilDiv(job.cols, kWarp * kThreadElements);
    ConvertTask task{
        .job = job,
        .blocks = static_cast<uint32_t>(CeilDiv(job.rows * chunks, kBlockThreads / kWarp)),
        .chunks = static_cast<uint32_t>(chunks),
        .aligned = input.col_stride == 1 &&
                   IsAligned(input.data, input.row_stride, SizeOf(input.dtype)) &&
                   IsAligned(job.output.data, job.output.pitch, SizeOf(job.output_dtype))};
    Functions kernel = ConvertKernel(input.dtype, job.output_dtype);
    int threads = kBlockThreads;
    constexpr int kFlatThreads = 128;
    const int64_t block_elements = int64_t{kFlatThreads} * kVec;
    if (jobs.size() == 1 && task.aligned && job.rows == 1 && job.cols % block_elements == 0 &&
        IsFp8(input.dtype) && input.layout.group.is_tensor() && input.scale_inv != nullptr &&
        !job.bias) {
      task.blocks = static_cast<uint32_t>(job.cols / block_elements);
      threads = kFlatThreads;
      kernel = SmallDequantizeKernel(input.dtype, job.output_dtype);
    }
    Add(launches, task, kernel, KernelOf(job), WorkOf(job).bytes, threads);
  }
  return launches;
}

std::vector<Launch<RopeTask>> PlanLaunches(const RopeJob& job) {
  const auto& [q, k] = job.operands;
  const int threads_log2 = std::bit_width(static_cast<uint32_t>(job.size / (2 * kVec) - 1));
  const auto token_blocks =
      static_cast<uint32_t>(CeilDiv(job.batch * job.tokens, kBlockThreads >> threads_log2));
  RopeTask task{job, token_blocks * (q.chunks() + k.chunks()), threads_log2, token_blocks};
  std::vector<Launch<RopeTask>> launches;
  Add(launches, task, RopeKernel(job), Kernel::kRope, WorkOf(job).bytes);
  if (q.grad_weight != nullptr || k.grad_weight != nullptr) {
    task.blocks = 2 * job.size / kSumColumns;
    Add(launches, task, RopeWeightSumsKernel(), Kernel::kColumnSums, 0);
  }
  return launches;
}

Launch<RepackTask> PlanLaunch(const RepackJob& job) {
  const auto across = static_cast<uint32_t>(CeilDiv(job.cols, kTile));
  const bool aligned = IsAligned(job.input.data, job.input.pitch, 1) &&
                       IsAligned(job.output.data, job.output.pitch, 1);
  return {RepackKernel(aligned),
          Kernel::kRepack,
          kBlockThreads,
          Sharing::kAlone,
          {{job, static_cast<uint32_t>(CeilDiv(job.rows, kTile)) * across, across}},
          WorkOf(job)};
}

}  // namespace fp8d::cuda
