#include "client/cli/files/tensor_file.h"

#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <limits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/npy.h"
#include "client/cli/files/safetensors.h"
#include "client/cli/text/text.h"
#include "client/cpp/tensors/strided.h"

namespace fp8d::cli {
namespace {

// The reason why a file that starts with `start` is of neither format.
std::string_view Misfit(std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kSignatures[] = {
      {kLfsSignature, kLfsPointer},
      {kNpyMagic, "a .npy file; save its tensor as safetensors"},
      {"PK\x03\x04",
       "a zip archive, such as .npz or a PyTorch checkpoint; save its tensors as safetensors"},
      {"GGUF", "a GGUF file; start from the model's safetensors"},
      {"\x89HDF", "an HDF5 file; save its tensors as safetensors"},
      {"\x1F\x8B", "compressed with gzip; decompress it first"},
      {"\x28\xB5\x2F\xFD", "compressed with zstd; decompress it first"},
      {"<!", "a web page, not the data; download the file again"},
      {"<html", "a web page, not the data; download the file again"},
      {"{", "JSON, such as a checkpoint's index; name one of the .safetensors files"},
  };
  if (start.empty()) return "the file is empty";
  if (start.size() <= sizeof(uint64_t)) return "truncated: too short to hold a header";
  if (start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    return "a Python pickle, which is never loaded; save its tensors as safetensors";
  }
  for (const auto& [signature, reason] : kSignatures) {
    if (start.starts_with(signature)) return reason;
  }
  return "neither a safetensors nor a .npy file";
}

absl::StatusOr<Contents> ReadContents(const InputFile& file, const std::filesystem::path& path) {
  if (file.ReadString(0, kNpyMagic.size()).value_or("") == kNpyMagic) {
    const std::string stem = path.stem();
    return ReadNpyHeader(file, IsUtf8(stem) && stem != kMetadataKey ? stem : "tensor");
  }
  return ReadSafetensors(file);
}

// A sparse file can claim any size. With an embedded server on the CPU, a tensor and its result
// are each in memory twice.
absl::Status CheckFitsInMemory(const Entry& entry) {
  static const uint64_t memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (entry.size() <= memory / 4) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("tensor ", Quote(entry.name), " takes ", FormatBytes(entry.size()),
                   ", over a quarter of this machine's ", FormatBytes(memory), " of memory"));
}

Bytes ToRowMajor(const Bytes& column_major, const Entry& entry) {
  std::vector<int64_t> strides;
  strides.reserve(entry.shape.size());
  for (int64_t stride = 1; const int64_t dimension : entry.shape) {
    strides.push_back(std::exchange(stride, stride * dimension));
  }
  Bytes row_major(column_major.size());
  client::internal::Gather(column_major.data(), entry.shape, strides, entry.type->size, row_major);
  return row_major;
}

absl::Status NarrowToFp32(Bytes& bytes) {
  const size_t count = bytes.size() / sizeof(double);
  for (size_t i = 0; i < count; ++i) {
    double wide = 0;
    std::memcpy(&wide, &bytes[i * sizeof(double)], sizeof(double));
    if (std::isfinite(wide) && std::abs(wide) > std::numeric_limits<float>::max()) {
      return absl::OutOfRangeError(
          absl::StrCat("the fp64 value ", wide, " is beyond fp32's range; scale the tensor down"));
    }
    const auto narrow = static_cast<float>(wide);
    std::memcpy(&bytes[i * sizeof(float)], &narrow, sizeof(float));
  }
  bytes.resize(count * sizeof(float));
  return absl::OkStatus();
}

}  // namespace

bool IsNpyPath(std::string_view path) { return absl::EndsWithIgnoreCase(path, ".npy"); }

absl::StatusOr<Contents> ReadSafetensors(const InputFile& file) {
  ABSL_ASSIGN_OR_RETURN(const std::string start,
                        file.ReadString(0, std::min<uint64_t>(file.size(), 64)));
  if (LooksLikeSafetensors(start)) return ReadSafetensorsHeader(file);
  return Invalid(Misfit(start));
}

absl::StatusOr<TensorReader> TensorReader::Open(const std::string& path) {
  TensorReader reader;
  reader.path_ = path;
  ABSL_ASSIGN_OR_RETURN(reader.file_, InputFile::Open(path), _.SetPrepend() << path << ": ");
  ABSL_ASSIGN_OR_RETURN(reader.contents_, ReadContents(*reader.file_, path),
                        _.SetPrepend() << path << ": ");
  for (const Entry& entry : reader.contents_.entries) {
    ABSL_RETURN_IF_ERROR(CheckFitsInMemory(entry)).SetPrepend() << path << ": ";
  }
  return reader;
}

absl::StatusOr<Bytes> TensorReader::Read(const Entry& entry) const {
  Bytes bytes(entry.size());
  ABSL_RETURN_IF_ERROR(file_->Read(entry.offset, bytes)).SetPrepend() << path_ << ": ";
  if (entry.big_endian) {
    for (size_t i = 0; i < bytes.size(); i += entry.type->size) {
      std::ranges::reverse(std::span(bytes).subspan(i, entry.type->size));
    }
  }
  if (entry.column_major) return ToRowMajor(bytes, entry);
  return bytes;
}

absl::StatusOr<client::TensorView> TensorReader::ReadView(const Entry& entry,
                                                          Bytes& storage) const {
  ABSL_ASSIGN_OR_RETURN(storage, Read(entry));
  if (entry.type->is_float64()) {
    ABSL_RETURN_IF_ERROR(NarrowToFp32(storage)).SetPrepend()
        << path_ << ": tensor " << Quote(entry.name) << ": ";
  }
  return client::TensorView{entry.type->dtype.value(), entry.shape, storage};
}

absl::StatusOr<TensorWriter> TensorWriter::Create(const std::string& path, Contents contents,
                                                  const TensorReader& source) {
  for (const std::string_view suffix : {".npz", ".pt", ".pth", ".gguf"}) {
    if (absl::EndsWithIgnoreCase(path, suffix)) {
      return Invalid(path, ": cannot write ", suffix, " files; name a .safetensors file");
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::string header,
                        IsNpyPath(path) ? LayOutNpy(contents) : LayOutSafetensors(contents),
                        _.SetPrepend() << path << ": ");
  TensorWriter writer;
  writer.size_ = header.size();
  for (const Entry& entry : contents.entries) {
    writer.size_ += entry.size();
    writer.unwritten_.emplace(entry.name, entry);
  }
  ABSL_ASSIGN_OR_RETURN(writer.file_, OutputFile::Create(path, &source.file()));
  ABSL_RETURN_IF_ERROR(writer.file_->Write(0, std::as_bytes(std::span(header))));
  return writer;
}

absl::Status TensorWriter::Write(const std::string& name, std::span<const std::byte> bytes) {
  const auto node = unwritten_.extract(name);
  if (node.empty() || node.mapped().size() != bytes.size()) {
    return absl::InternalError(
        absl::StrCat("the output has no place for ", bytes.size(), " bytes of ", Quote(name)));
  }
  return file_->Write(node.mapped().offset, bytes);
}

absl::Status TensorWriter::Copy(const TensorReader& source, std::span<const Entry> entries) {
  for (const Entry& entry : entries) {
    ABSL_ASSIGN_OR_RETURN(const Bytes bytes, source.Read(entry));
    ABSL_RETURN_IF_ERROR(Write(entry.name, bytes));
  }
  return absl::OkStatus();
}

absl::Status TensorWriter::Commit() {
  if (unwritten_.empty()) return file_->Commit();
  return absl::InternalError(Quote(unwritten_.begin()->first) + " was never written");
}

std::vector<std::span<const Entry>> Batches(std::span<const Entry> entries) {
  constexpr uint64_t kBatchBytes = uint64_t{32} << 20;
  std::vector<std::span<const Entry>> batches;
  while (!entries.empty()) {
    size_t count = 1;
    for (uint64_t bytes = entries[0].size(); count < entries.size(); ++count) {
      bytes += entries[count].size();
      if (bytes > kBatchBytes) break;
    }
    batches.push_back(entries.first(count));
    entries = entries.subspan(count);
  }
  return batches;
}

}  // namespace fp8d::cli
