// An input is one file. If it opens, all of it must read, and what fp8ctl would make of it must
// open too.

#include <sys/mman.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/files/npy.h"
#include "client/cli/files/safetensors.h"
#include "client/cli/files/tensor_file.h"
#include "tests/fuzz/file_maker.h"
#include "tests/fuzz/refusal.h"
#include "tests/fuzz/targets.h"

namespace fp8d::fuzz {
namespace {

// Opens a file in memory that has `start` and then `zeros` more bytes, in place of the last.
absl::StatusOr<cli::TensorReader> OpenBytes(const std::string& start, uint64_t zeros = 0) {
  static const int descriptor = memfd_create("fuzz", MFD_CLOEXEC);
  PCHECK(ftruncate(descriptor, static_cast<off_t>(start.size() + zeros)) == 0);
  PCHECK(pwrite(descriptor, start.data(), start.size(), 0) == std::ssize(start));
  return cli::TensorReader::Open(absl::StrCat("/proc/self/fd/", descriptor));
}

void ReadEverything(const cli::TensorReader& reader) {
  for (const cli::Entry& entry : reader.contents().entries) {
    CHECK_LE(entry.offset + entry.size(), reader.file().size());
    cli::Bytes bytes = reader.Read(entry).value();
    CHECK_EQ(bytes.size(), entry.size());
    if (entry.type->is_float64()) Passes(reader.ReadView(entry, bytes).status());
  }
}

// The contents as they are read from behind `header`, which was laid out for them.
cli::Contents Reopen(const std::string& header, const cli::Contents& contents) {
  uint64_t bytes = 0;
  for (const cli::Entry& entry : contents.entries) bytes += entry.size();
  const absl::StatusOr<cli::TensorReader> reader = OpenBytes(header, bytes);
  CHECK_OK(reader);
  CHECK_EQ(reader->contents().entries.size(), contents.entries.size());
  return reader->contents();
}

void Quantize(const cli::Contents& source, client::Granularity granularity) {
  if (!Passes(cli::CheckNotQuantized(source))) return;
  absl::StatusOr<cli::Contents> plan = cli::PlanFp8File(source, {.granularity = granularity});
  if (!Passes(plan.status())) return;
  const absl::StatusOr<cli::Fp8File> file =
      cli::Fp8File::Parse(Reopen(cli::LayOutSafetensors(*plan).value(), *plan));
  CHECK_OK(file);
  CHECK_EQ(file->payloads.size() + file->unchanged.entries.size(), source.entries.size());
  CHECK(file->unchanged.metadata == source.metadata);
}

}  // namespace

bool FuzzFiles(Choices choices) {
  const client::Granularity granularity = choices.Among(client::kGranularities);
  const bool rewrite = choices.OneIn(4);
  const absl::StatusOr<cli::TensorReader> reader = OpenBytes(MakeFile(choices));
  if (!Passes(reader.status())) return false;
  ReadEverything(*reader);
  cli::Contents contents = reader->contents();
  Passes(cli::Fp8File::Parse(contents).status());
  if (!rewrite) return true;
  Quantize(contents, granularity);
  if (const auto header = cli::LayOutNpy(contents); Passes(header.status())) {
    CHECK(Reopen(*header, contents).entries.front().shape == contents.entries.front().shape);
  }
  return true;
}

}  // namespace fp8d::fuzz
