#include "tests/fuzz/file_maker.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/files/npy.h"
#include "client/cli/files/safetensors.h"
#include "tests/fuzz/vandal.h"

namespace fp8d::fuzz {
namespace {

cli::Entry MakeEntry(Choices& choices, std::string_view type) {
  cli::Entry entry{.type = cli::ElementType::FromName(type)};
  for (int i = choices.Below(4); i > 0; --i) entry.shape.push_back(choices.Among({1, 2, 3, 5, 0}));
  return entry;
}

// Replaces one word, number or sign of a header, so that the rest still parses.
void DamageToken(Choices& choices, std::string& text) {
  const auto in_word = [](char c) { return absl::ascii_isalnum(c) || c == '_'; };
  auto start = text.begin() + choices.Below(text.size() + 1);
  const bool number = choices.OneIn(2);
  if (number) start = std::find_if(start, text.end(), absl::ascii_isdigit);
  while (start != text.begin() && in_word(start[-1])) --start;
  auto end = std::find_if_not(start, text.end(), in_word);
  if (end == start && end != text.end()) ++end;
  text.replace(start, end,
               number ? absl::StrCat(AwkwardInteger(choices))
                      : choices.Among({"",
                                       "null",
                                       "[]",
                                       "{}",
                                       "[[[[[[[[[[[[[[[[[",
                                       "1e99",
                                       "-0",
                                       "0.5",
                                       "18446744073709551616",
                                       "\\u0000",
                                       "\\ud800",
                                       "\\u001b",
                                       "F4",
                                       "F8_E8M0",
                                       "F8_E5M2",
                                       "I8",
                                       "F64",
                                       "O",
                                       "V2",
                                       "mx",
                                       "row",
                                       "128x128",
                                       "a",
                                       "a_scale_inv",
                                       "a.qweight",
                                       "__metadata__"}));
}

// The header's length in `length_bytes`, the header, and the tensors.
std::string Assemble(Choices& choices, std::string header, size_t length_bytes, size_t data_bytes) {
  DamageHeader(choices, header);
  const uint64_t length = choices.OneIn(16) ? AwkwardInteger(choices) : header.size();
  return absl::StrCat(std::string_view(reinterpret_cast<const char*>(&length), length_bytes),
                      header, std::string(data_bytes, choices.Among({'\x3D', '\x7F', '\xFF'})));
}

std::string MakeNpy(Choices& choices) {
  const cli::Entry entry = MakeEntry(choices, choices.Among({"fp32", "fp64", "fp16", "int8"}));
  const char* order = choices.Among({"<", ">", "|"});
  const std::string header =
      absl::StrCat("{'descr': '", order, entry.type->npy,
                   "', 'fortran_order': ", choices.Among({"False", "True"}), ", 'shape': (",
                   absl::StrJoin(entry.shape, ", "), "), }\n");
  const char version = static_cast<char>(1 + choices.Below(3));
  return absl::StrCat(cli::kNpyMagic, std::string{version, 0},
                      Assemble(choices, header, version == 1 ? 2 : 4, entry.size()));
}

std::string MakeSafetensors(Choices& choices, bool quantized) {
  cli::Contents contents;
  for (const char* name : {"a", "b", "c"}) {
    const char* type = choices.Among({"fp32", "fp64", "bf16", "fp16", "int64", "bool", "e4m3"});
    contents.entries.emplace_back(MakeEntry(choices, type)).name = name;
    if (!choices.OneIn(2)) break;
  }
  if (choices.OneIn(4)) contents.metadata["format"] = "pt";
  if (quantized) {
    contents =
        cli::PlanFp8File(contents, {.granularity = choices.Among(client::kGranularities)}).value();
  }
  const std::string header = cli::LayOutSafetensors(contents).value();
  size_t data_bytes = 0;
  for (const cli::Entry& entry : contents.entries) data_bytes += entry.size();
  return Assemble(choices, header.substr(sizeof(uint64_t)), sizeof(uint64_t), data_bytes);
}

}  // namespace

void DamageHeader(Choices& choices, std::string& text) {
  for (int i = 0; i < 6 && choices.OneIn(2); ++i) {
    choices.OneIn(4) ? DamageBytes(choices, text) : DamageToken(choices, text);
  }
}

std::string MakeFile(Choices& choices) {
  const int kind = choices.Below(7);
  if (kind == 6) return std::string(choices.Bytes(std::string::npos));
  std::string file = kind < 2 ? MakeNpy(choices) : MakeSafetensors(choices, kind >= 4);
  if (choices.OneIn(8)) DamageBytes(choices, file);
  return file;
}

}  // namespace fp8d::fuzz
