#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands/commands.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/files/tensor_file.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

const ElementType* RestoredType(const DequantizeArgs& args, const Fp8File::Scaling& scaling) {
  if (args.type != nullptr) return args.type;
  const bool numpy_lacks_it = IsNpyPath(args.output) && scaling.original_type->npy.empty();
  return numpy_lacks_it ? ElementType::Of(client::DType::kFp32) : scaling.original_type;
}

absl::Status RestoreBatch(const client::Client& client, const DequantizeArgs& args,
                          const TensorReader& reader, const Fp8File& file,
                          std::span<const Entry> batch, TensorWriter& writer) {
  std::vector<Bytes> storage(2 * batch.size());
  std::vector<client::DequantizeItem> items(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    const Fp8File::Scaling& scaling = file.scalings.at(batch[i].name);
    items[i] = {.name = batch[i].name,
                .granularity = scaling.granularity,
                .dtype = RestoredType(args, scaling)->dtype.value()};
    ABSL_ASSIGN_OR_RETURN(items[i].data, reader.ReadView(batch[i], storage[2 * i]));
    ABSL_ASSIGN_OR_RETURN(items[i].scale_inv,
                          reader.ReadView(scaling.scale_inv, storage[2 * i + 1]));
  }
  ABSL_ASSIGN_OR_RETURN(const auto results, client.DequantizeBatch(items));
  for (size_t i = 0; i < batch.size(); ++i) {
    const std::string& name = batch[i].name;
    if (RestoredType(args, file.scalings.at(name))->is_float64()) {
      const std::vector<double> wide(results[i].floats().begin(), results[i].floats().end());
      ABSL_RETURN_IF_ERROR(writer.Write(name, std::as_bytes(std::span(wide))));
    } else {
      ABSL_RETURN_IF_ERROR(writer.Write(name, results[i].bytes()));
    }
  }
  return absl::OkStatus();
}

void PrintRestored(const DequantizeArgs& args, const Fp8File& file,
                   const std::vector<Entry>& restored, uint64_t output_bytes, bool json) {
  const std::vector<Entry>& copied = file.unchanged.entries;
  Report tensors = EntriesReport(restored);
  Table table("lllll");
  table.Add({"TENSOR", "DTYPE", "SHAPE", "FROM", "GRANULARITY"});
  for (size_t i = 0; i < restored.size(); ++i) {
    const std::string format(file.payloads[i].type->name);
    const std::string granularity(client::Name(file.scalings.at(restored[i].name).granularity));
    tensors[i].update({{"format", format}, {"granularity", granularity}});
    table.Add(EntryCells(restored[i], {format, granularity}));
  }
  if (json) {
    PrintReport({{"input", args.input},
                 {"output", args.output},
                 {"output_bytes", output_bytes},
                 {"tensors", tensors},
                 {"copied", EntriesReport(copied)}});
    return;
  }
  for (const Entry& entry : copied) table.Add(EntryCells(entry, {"copied"}));
  table.Print();
  std::cout << absl::StrFormat("\n%s restored, %d copied\n%s: %s\n",
                               Count(restored.size(), "tensor"), copied.size(), Escape(args.output),
                               FormatBytes(output_bytes));
}

}  // namespace

absl::Status RunDequantize(const GlobalOptions& global, const DequantizeArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const TensorReader reader, TensorReader::Open(args.input));
  ABSL_ASSIGN_OR_RETURN(const Fp8File file, Fp8File::Parse(reader.contents()),
                        _.SetPrepend() << args.input << ": ");
  std::vector<Entry> restored = file.payloads;
  for (Entry& entry : restored) entry.type = RestoredType(args, file.scalings.at(entry.name));
  Contents plan = file.unchanged;
  plan.entries.insert(plan.entries.end(), restored.begin(), restored.end());

  ABSL_ASSIGN_OR_RETURN(TensorWriter writer,
                        TensorWriter::Create(args.output, std::move(plan), reader));
  for (const Entry& entry : restored) {
    const ElementType* original = file.scalings.at(entry.name).original_type;
    if (args.type == nullptr && entry.type != original) {
      PrintNote(absl::StrFormat(".npy has no %s, so the values are written as %s", original->name,
                                entry.type->name));
    }
  }
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  for (const std::span<const Entry> batch : Batches(file.payloads)) {
    ABSL_RETURN_IF_ERROR(RestoreBatch(endpoint.client, args, reader, file, batch, writer));
  }
  ABSL_RETURN_IF_ERROR(writer.Copy(reader, file.unchanged.entries));
  ABSL_RETURN_IF_ERROR(writer.Commit());
  PrintRestored(args, file, restored, writer.size(), global.json);
  return absl::OkStatus();
}

}  // namespace fp8d::cli
