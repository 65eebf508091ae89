#ifndef FP8D_SERVER_OPERATIONS_DROPPING_STREAM_H_
#define FP8D_SERVER_OPERATIONS_DROPPING_STREAM_H_

#include <span>

#include "kernels/backend.h"
#include "server/messages/operations.h"

namespace fp8d {

// Passes a call's launches on until the call is abandoned, and then drops them.
class DroppingStream final : public Stream {
 public:
  DroppingStream(Stream& stream, const Call& call, bool spoils)
      : stream_(stream), call_(call), spoils_(spoils) {}

  bool dropped() const { return dropped_; }

  void Copy(void* to, const void* from, size_t bytes) override {
    if (Wanted()) stream_.Copy(to, from, bytes);
  }
  void Zero(void* device, size_t bytes) override {
    if (Wanted()) stream_.Zero(device, bytes);
  }
  void ZeroRows(Rows<uint8_t> device, int64_t rows, size_t bytes) override {
    if (Wanted()) stream_.ZeroRows(device, rows, bytes);
  }
  void Cast(std::span<const CastJob> jobs) override {
    if (Wanted()) stream_.Cast(jobs);
  }
  void Convert(std::span<const ConvertJob> jobs) override {
    if (Wanted()) stream_.Convert(jobs);
  }
  void Repack(const RepackJob& job) override {
    if (Wanted()) stream_.Repack(job);
  }
  void Matmul(const MatmulJob& job) override {
    if (Wanted()) stream_.Matmul(job);
  }
  void Grouped(const GroupedJob& job) override {
    if (Wanted()) stream_.Grouped(job);
  }
  void Mark() override { stream_.Mark(); }
  absl::StatusOr<Timeline> Finish() override { return stream_.Finish(); }

 private:
  bool Wanted() {
    dropped_ = dropped_ || (call_.is_abandoned && call_.is_abandoned(spoils_));
    return !dropped_;
  }

  Stream& stream_;
  const Call& call_;
  const bool spoils_;
  bool dropped_ = false;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_DROPPING_STREAM_H_
