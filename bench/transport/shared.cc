// The tables of tensors that already lie in memory which the server maps.

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "bench/transport/measure.h"
#include "bench/transport/tables.h"
#include "client/cpp/transport/grpc_channel.h"
#include "fp8d/v1/service.grpc.pb.h"

#ifdef FP8D_CUDA
#include <cuda_runtime.h>
#endif

namespace fp8d::bench {
namespace {

client::QuantizeOptions ScaledBy(bool delayed, const std::string& slot) {
  if (delayed) return {.scaling = client::Delayed{slot}};
  return {};
}

absl::StatusOr<double> TimePinnedCopy([[maybe_unused]] size_t size) {
#ifdef FP8D_CUDA
  const auto check = [](cudaError_t error) {
    return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
  };
  void* host = nullptr;
  ABSL_RETURN_IF_ERROR(check(cudaMallocHost(&host, size)));
  const std::unique_ptr<void, decltype(&cudaFreeHost)> pinned(host, cudaFreeHost);
  void* device = nullptr;
  ABSL_RETURN_IF_ERROR(check(cudaMalloc(&device, size)));
  const std::unique_ptr<void, decltype(&cudaFree)> resident(device, cudaFree);
  return MedianSeconds(
      [&] { return check(cudaMemcpy(device, host, size, cudaMemcpyHostToDevice)); });
#else
  return absl::UnimplementedError("this program was built with FP8D_CUDA=OFF");
#endif
}

// One rank's eighth of each linear weight of Llama-3-8B, as in bench/shards.py.
std::vector<client::Shape> ShardShapes(int64_t ranks) {
  std::vector<client::Shape> shapes;
  for (int layer = 0; layer < 32; ++layer) {
    for (const int64_t rows : {4096, 1024, 1024, 4096, 14336, 14336}) {
      shapes.push_back({rows / ranks, 4096});
    }
    shapes.push_back({4096 / ranks, 14336});
  }
  return shapes;
}

// The server's own timing of the same casts, in private buffers. Only Run reports one.
absl::StatusOr<double> TimeKernels(const Setup& setup, const client::Session& session,
                                   const std::vector<client::QuantizeItem>& items, bool delayed) {
  int64_t total = 0;
  for (const auto& item : items) total += item.input.shape[0] * item.input.shape[1];
  ABSL_ASSIGN_OR_RETURN(const auto inputs, session.Allocate(client::DType::kFp32, {total}));
  ABSL_ASSIGN_OR_RETURN(const auto outputs, session.Allocate(client::DType::kE4M3, {total}));
  v1::RunRequest request;
  request.set_session_id(session.id());
  request.set_report_timing(true);
  v1::QuantizeRequest& casts = *request.add_operations()->mutable_quantize();
  int64_t offset = 0;
  for (const client::QuantizeItem& item : items) {
    v1::QuantizeItem& to = *casts.add_items();
    if (delayed) to.mutable_delayed()->set_slot(absl::StrCat(offset));
    v1::Tensor& input = *to.mutable_input();
    input.set_dtype(v1::DATA_TYPE_FP32);
    input.mutable_shape()->Assign(item.input.shape.begin(), item.input.shape.end());
    input.mutable_buffer()->set_buffer_id(inputs.buffer_id());
    input.mutable_buffer()->set_offset(offset * sizeof(float));
    to.mutable_data_to()->set_buffer_id(outputs.buffer_id());
    to.mutable_data_to()->set_offset(offset);
    offset += item.input.shape[0] * item.input.shape[1];
  }
  v1::Fp8Service::Stub stub(grpc::CreateCustomChannel(
      setup.unix_address, grpc::InsecureChannelCredentials(), client::internal::ChannelSettings()));
  std::vector<double> seconds(11);
  for (double& compute : seconds) {
    grpc::ClientContext context;
    v1::RunResponse response;
    const grpc::Status status = stub.Run(&context, request, &response);
    if (!status.ok()) return absl::InternalError(status.error_message());
    compute = response.timing().compute_seconds();
  }
  return Quantile(seconds, 0.5);
}

}  // namespace

absl::Status MeasureSharedMemory(const Setup& setup, Table& table) {
  const client::Shape shape = setup.large_shape();
  const size_t size = 2 * shape[0] * shape[1];
  const double gigabytes = static_cast<double>(size) / 1e9;
  table["title"] = absl::StrCat("Shared memory, C++: ", size >> 20,
                                " MiB of bf16, beside the pinned copy to the GPU");
  ABSL_ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Make(client::DType::kBf16, size / 2));
  ABSL_ASSIGN_OR_RETURN(const auto client, setup.Connect(client::Transport::kSharedMemory));
  ABSL_ASSIGN_OR_RETURN(const client::Session session, OpenSession(client));
  ABSL_ASSIGN_OR_RETURN(const client::Tensor shared, pattern.Share(session, shape, std::nullopt));
  double ceiling = 0;
  if (setup.gpu) {
    ABSL_ASSIGN_OR_RETURN(ceiling, TimePinnedCopy(size));
  }
  for (const bool in_place : {true, false}) {
    for (const bool delayed : {true, false}) {
      const client::TensorView input = in_place ? shared.view() : pattern.View(shape);
      const auto cast = [&] { return session.Quantize(input, ScaledBy(delayed, "x")); };
      ABSL_ASSIGN_OR_RETURN(const client::QuantizedTensor first, cast());
      ABSL_RETURN_IF_ERROR(pattern.Check(first));
      ABSL_ASSIGN_OR_RETURN(const double ours, MedianSeconds([&] { return cast().status(); }));
      table["rows"].push_back({{"Input", in_place ? "in the buffer" : "copied in"},
                               {"Scaling", delayed ? "delayed" : "dynamic"},
                               {"ms", ours * 1e3},
                               {"GB/s", gigabytes / ours},
                               {"Ceiling GB/s", setup.gpu ? Table(gigabytes / ceiling) : Table()},
                               {"Share", setup.gpu ? Table(ceiling / ours) : Table()}});
    }
  }
  return absl::OkStatus();
}

absl::Status MeasureShards(const Setup& setup, Table& table) {
  const int64_t ranks = setup.gpu ? 8 : 1024;
  table["title"] =
      absl::StrCat(setup.gpu ? "CUDA IPC" : "Shared memory",
                   ", C++: 224 Llama-3-8B fp32 weights, 1/", ranks, " shards, cast in one call");
  ABSL_ASSIGN_OR_RETURN(const Pattern pattern,
                        Pattern::Make(client::DType::kFp32, 14336 * 4096 / ranks));
  ABSL_ASSIGN_OR_RETURN(
      const auto client,
      setup.Connect(setup.gpu ? client::Transport::kCudaIpc : client::Transport::kSharedMemory));
  ABSL_ASSIGN_OR_RETURN(const client::Session session, OpenSession(client));
  std::vector<client::Tensor> shards;
  for (const client::Shape& shape : ShardShapes(ranks)) {
    ABSL_ASSIGN_OR_RETURN(shards.emplace_back(), pattern.Share(session, shape, setup.gpu));
  }
  ABSL_ASSIGN_OR_RETURN(const double empty,
                        MedianSeconds([&] { return client.GetServerInfo().status(); }));
  for (const bool delayed : {true, false}) {
    std::vector<client::QuantizeItem> items(shards.size());
    for (size_t i = 0; i < items.size(); ++i) {
      items[i] = {.input = shards[i].view(), .options = ScaledBy(delayed, absl::StrCat("w", i))};
    }
    ABSL_ASSIGN_OR_RETURN(auto first, session.QuantizeBatch(items));
    for (; !first.empty(); first.pop_back()) ABSL_RETURN_IF_ERROR(pattern.Check(first.back()));
    ABSL_ASSIGN_OR_RETURN(const double ours,
                          MedianSeconds([&] { return session.QuantizeBatch(items).status(); }));
    ABSL_ASSIGN_OR_RETURN(const double kernels, TimeKernels(setup, session, items, delayed));
    table["rows"].push_back({{"Scaling", delayed ? "delayed" : "dynamic"},
                             {"Call µs", ours * 1e6},
                             {"Empty call µs", empty * 1e6},
                             {"Kernels µs", kernels * 1e6},
                             {"Overhead µs", (ours - empty - kernels) * 1e6}});
  }
  return absl::OkStatus();
}

}  // namespace fp8d::bench
