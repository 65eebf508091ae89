#include "client/cli/files/fp8_file.h"

#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/json.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

constexpr char kVersionKey[] = "fp8d.format_version";
constexpr char kTensorsKey[] = "fp8d.tensors";
constexpr char kFormatVersion[] = "1";

using EntryIndex = std::map<std::string_view, const Entry*>;

EntryIndex IndexByName(const Contents& contents) {
  EntryIndex index;
  for (const Entry& entry : contents.entries) index[entry.name] = &entry;
  return index;
}

Entry ScaleEntry(const Entry& tensor, client::Granularity granularity) {
  const bool mx = granularity == client::Granularity::kMx;
  return {.name = ScaleName(tensor.name),
          .type = ElementType::Of(mx ? client::DType::kE8M0 : client::DType::kFp32),
          .shape = client::ScaleShape(tensor.shape, granularity)};
}

absl::StatusOr<Json> ReadRecords(const Metadata& metadata) {
  const auto version = metadata.find(kVersionKey);
  if (version == metadata.end()) {
    return Invalid("not written by `fp8ctl quantize`: its metadata has no ", Quote(kVersionKey));
  }
  if (version->second != kFormatVersion) {
    return absl::UnimplementedError(absl::StrCat(kVersionKey, " is ", Quote(version->second),
                                                 ", but this release reads version ",
                                                 kFormatVersion, "; use a newer fp8ctl"));
  }
  const auto records = metadata.find(kTensorsKey);
  if (records == metadata.end()) {
    return Invalid("its metadata has no " + Quote(kTensorsKey));
  }
  ABSL_ASSIGN_OR_RETURN(Json json, ParseJsonObject(records->second),
                        _.SetPrepend() << kTensorsKey << ": ");
  return json;
}

absl::StatusOr<Fp8File::Scaling> ParseScaling(const std::string& name, const Json& record,
                                              const EntryIndex& index) {
  const auto payload = index.find(name);
  if (payload == index.end()) return absl::NotFoundError("in the metadata, but not in the file");
  const std::optional<client::DType> dtype = payload->second->type->dtype;
  if (dtype != client::DType::kE4M3 && dtype != client::DType::kE5M2) {
    return Invalid("is ", payload->second->type->name, ", not e4m3 or e5m2");
  }

  ABSL_ASSIGN_OR_RETURN(const std::string code, StringField(record, "dtype"));
  const ElementType* original_type = ElementType::FromSafetensors(code);
  if (original_type == nullptr || !original_type->is_wide_float()) {
    return Invalid("cannot be restored to the dtype " + Quote(code));
  }
  ABSL_ASSIGN_OR_RETURN(const std::string grouping, StringField(record, "granularity"));
  const std::optional<client::Granularity> granularity = Named(grouping, client::kGranularities);
  if (!granularity) return Invalid("unknown granularity " + Quote(grouping));

  ABSL_ASSIGN_OR_RETURN(const std::string scale_name, StringField(record, "scale_inv"));
  const auto scale = index.find(scale_name);
  if (scale == index.end()) {
    return absl::NotFoundError("its scale tensor " + Quote(scale_name) + " is missing");
  }
  const Entry expected = ScaleEntry(*payload->second, *granularity);
  if (scale->second->type != expected.type || scale->second->shape != expected.shape) {
    return Invalid("its scale tensor ", Quote(scale_name), " is ", Describe(*scale->second),
                   ", but the granularity ", grouping, " needs ", Describe(expected));
  }
  return Fp8File::Scaling{*scale->second, *granularity, original_type};
}

}  // namespace

bool IsQuantizable(const Entry& entry) { return entry.type->is_wide_float() && entry.size() > 0; }

std::string ScaleName(const std::string& name) { return name + "_scale_inv"; }

absl::Status CheckNotQuantized(const Contents& contents) {
  if (contents.metadata.contains(kVersionKey) || contents.metadata.contains(kTensorsKey)) {
    return Invalid("already quantized by fp8ctl; start from the original, or dequantize it first");
  }
  for (const Entry& entry : contents.entries) {
    // The names under which GPTQ, AWQ, compressed-tensors and bitsandbytes store packed weights.
    const bool packed =
        !entry.type->is_wide_float() &&
        (entry.name.ends_with(".qweight") || entry.name.ends_with(".weight_packed") ||
         absl::StrContains(entry.name, ".quant_state.bitsandbytes"));
    if (packed || entry.type->is_fp8()) {
      return Invalid("already quantized: tensor ", Quote(entry.name), " is ", entry.type->name,
                     "; start from the original");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Contents> PlanFp8File(const Contents& source,
                                     const client::QuantizeOptions& options) {
  const EntryIndex index = IndexByName(source);
  Contents plan{.metadata = source.metadata};
  Json records = Json::object();
  for (const Entry& entry : source.entries) {
    plan.entries.push_back(entry);
    if (!IsQuantizable(entry)) continue;
    plan.entries.back().type = ElementType::FromName(client::Name(options.format));
    const Entry& scale = plan.entries.emplace_back(ScaleEntry(entry, options.granularity));
    if (index.contains(scale.name)) {
      return absl::AlreadyExistsError(
          absl::StrCat("the scales of tensor ", Quote(entry.name), " need the name ",
                       Quote(scale.name), ", which another tensor has; rename one of the two"));
    }
    records[entry.name] = {{"dtype", entry.type->safetensors},
                           {"granularity", client::Name(options.granularity)},
                           {"pow2", options.pow2},
                           {"scale_inv", scale.name}};
  }
  plan.metadata[kVersionKey] = kFormatVersion;
  plan.metadata[kTensorsKey] = records.dump();
  return plan;
}

absl::StatusOr<Fp8File> Fp8File::Parse(const Contents& contents) {
  ABSL_ASSIGN_OR_RETURN(const Json records, ReadRecords(contents.metadata));
  const EntryIndex index = IndexByName(contents);
  Fp8File file;
  std::set<std::string> scale_names;
  for (const auto& [name, record] : records.items()) {
    ABSL_ASSIGN_OR_RETURN(Scaling scaling, ParseScaling(name, record, index),
                          _.SetPrepend() << "tensor " << Quote(name) << ": ");
    scale_names.insert(scaling.scale_inv.name);
    file.scalings.emplace(name, std::move(scaling));
  }
  for (const Entry& entry : contents.entries) {
    if (file.scalings.contains(entry.name)) {
      file.payloads.push_back(entry);
    } else if (scale_names.contains(entry.name)) {
      continue;
    } else if (entry.type->is_fp8()) {
      return Invalid("tensor ", Quote(entry.name), " is ", entry.type->name, ", but ", kTensorsKey,
                     " gives no scales for it");
    } else {
      file.unchanged.entries.push_back(entry);
    }
  }
  file.unchanged.metadata = contents.metadata;
  file.unchanged.metadata.erase(kVersionKey);
  file.unchanged.metadata.erase(kTensorsKey);
  return file;
}

}  // namespace fp8d::cli
