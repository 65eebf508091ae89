// A C interface to the kernels, so that the benchmark can run them on PyTorch's own tensors and
// streams. bench/shim.py declares the same structures.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "kernels/cuda/stream.h"
#include "server/metrics/metrics.h"

namespace fp8d {
namespace {

struct Job {
  int64_t rows, cols, dtype, producer, row_shift, col_shift;
  double tensor_scale;
  void *input, *second, *weight, *bias;
  uint8_t *data, *transposed, *e8m0;
  float *scale, *scale_inv, *amax;
  // A Tally, and from kTallyBytes on the scratch memory.
  uint8_t* zeroed;
  // Where Dequantize writes.
  void* output;
  Moments* moments;
};

constexpr size_t kTallyBytes = 32;
static_assert(sizeof(Tally) <= kTallyBytes);

struct Shim {
  std::unique_ptr<Backend> backend;
  std::unique_ptr<Stream> stream;
  // As the server's are. On a GPU, `stream` records no events.
  std::unique_ptr<Stream> timed_stream;
  Metrics metrics{"bench", {"device"}};
  std::string error;

  const char* Report(const absl::Status& status) {
    error = status.ToString();
    return status.ok() ? nullptr : error.c_str();
  }

  absl::Status Open(bool gpu, [[maybe_unused]] void* cuda_stream) {
    if (!gpu) {
      backend = cpu::NewBackend();
      ABSL_ASSIGN_OR_RETURN(stream, backend->NewStream(Priority::kNormal));
      ABSL_ASSIGN_OR_RETURN(timed_stream, backend->NewStream(Priority::kNormal));
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(backend, cuda::NewBackend(0));
    ABSL_ASSIGN_OR_RETURN(timed_stream, backend->NewStream(Priority::kNormal));
#ifdef FP8D_CUDA
    ABSL_ASSIGN_OR_RETURN(stream, cuda::BorrowStream(0, static_cast<CUstream_st*>(cuda_stream)));
#endif
    return absl::OkStatus();
  }
};

Shim& TheShim() {
  static Shim& shim = *new Shim();
  return shim;
}

CastJob ToCast(const Job& job) {
  const auto dtype = static_cast<DType>(job.dtype);
  const Group group{static_cast<uint8_t>(job.row_shift), static_cast<uint8_t>(job.col_shift)};
  return {.source = {.rows = job.rows,
                     .cols = job.cols,
                     .dtype = dtype,
                     .producer = static_cast<Producer>(job.producer),
                     .eps = 1e-5f,
                     .input = {job.input, job.cols},
                     .second = {job.second, job.cols},
                     .weight = {job.weight, dtype},
                     .bias = {job.bias, dtype},
                     .moments = job.moments},
          .target = {.rule = {.e8m0 = group == kMxGroup},
                     .tensor_scale = static_cast<float>(job.tensor_scale),
                     .layout = ScaleLayout::RowMajor(group, job.cols),
                     .data = {job.data, job.cols},
                     .transposed = {job.transposed, job.rows},
                     .scale = job.scale,
                     .scale_inv = job.scale_inv,
                     .amax = job.amax,
                     .e8m0 = job.e8m0,
                     .tally = reinterpret_cast<Tally*>(job.zeroed),
                     .scratch = job.zeroed + kTallyBytes}};
}

}  // namespace
}  // namespace fp8d

extern "C" {

// These two return an error's text, or null.
const char* fp8d_open(int gpu, void* cuda_stream) {
  return fp8d::TheShim().Report(fp8d::TheShim().Open(gpu != 0, cuda_stream));
}

const char* fp8d_finish() {
  return fp8d::TheShim().Report(fp8d::TheShim().stream->Finish().status());
}

size_t fp8d_zeroed_bytes(const void* job) {
  const fp8d::CastJob cast = fp8d::ToCast(*static_cast<const fp8d::Job*>(job));
  return fp8d::kTallyBytes + fp8d::TheShim().backend->ScratchBytes(
                                 cast.source.rows, cast.source.cols, cast.target.layout.group);
}

void fp8d_cast(const void* jobs, size_t count) {
  std::vector<fp8d::CastJob> casts;
  for (const fp8d::Job& job : std::span(static_cast<const fp8d::Job*>(jobs), count)) {
    casts.push_back(fp8d::ToCast(job));
  }
  fp8d::TheShim().stream->Cast(casts);
}

// Casts each job alone, between the marks of a server's call, and waits. Returns an error's text.
const char* fp8d_call(const void* jobs, size_t count, int timed) {
  fp8d::Shim& shim = fp8d::TheShim();
  fp8d::Stream& stream = timed != 0 ? *shim.timed_stream : *shim.stream;
  stream.Mark();
  stream.Mark();
  for (const fp8d::Job& job : std::span(static_cast<const fp8d::Job*>(jobs), count)) {
    const fp8d::CastJob cast = fp8d::ToCast(job);
    stream.Cast({&cast, 1});
  }
  stream.Mark();
  stream.Mark();
  const absl::StatusOr<fp8d::Timeline> timeline = stream.Finish();
  if (timeline.ok() && timed != 0) shim.metrics.CountKernels(0, timeline->kernels);
  return shim.Report(timeline.status());
}

// Widens `input`, E4M3 with one `scale_inv`, to `output` in `dtype`.
void fp8d_dequantize(const void* erased) {
  const auto& job = *static_cast<const fp8d::Job*>(erased);
  const fp8d::ConvertJob convert{
      .rows = job.rows,
      .cols = job.cols,
      .input = {.data = job.input, .row_stride = job.cols, .scale_inv = job.scale_inv},
      .output = {job.output, job.cols},
      .output_dtype = static_cast<fp8d::DType>(job.dtype)};
  fp8d::TheShim().stream->Convert({&convert, 1});
}

}  // extern "C"
