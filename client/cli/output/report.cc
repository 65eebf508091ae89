#include "client/cli/output/report.h"

#include <iostream>

namespace fp8d::cli {

void PrintReport(const Report& report) {
  std::cout << report.dump(2, ' ', /*ensure_ascii=*/true, Report::error_handler_t::replace) << '\n';
}

Report EntryReport(const Entry& entry) {
  return {{"name", entry.name}, {"dtype", entry.type->name}, {"shape", entry.shape}};
}

Report EntriesReport(std::span<const Entry> entries) {
  Report list = Report::array();
  for (const Entry& entry : entries) list.push_back(EntryReport(entry));
  return list;
}

std::vector<std::string> EntryCells(const Entry& entry, std::vector<std::string> rest) {
  rest.insert(rest.begin(),
              {entry.name, std::string(entry.type->name), client::ToString(entry.shape)});
  return rest;
}

std::optional<bool> GuardOf(const client::LayerOptions& options) {
  for (const auto scaling :
       {options.input_scaling, options.weight_scaling, options.grad_output_scaling}) {
    if (scaling == client::Scaling::kDelayed) return options.guard;
  }
  return std::nullopt;
}

std::string_view GuardName(const client::LayerOptions& options) {
  const std::optional<bool> guard = GuardOf(options);
  if (!guard) return "unused";
  return *guard ? "on" : "off";
}

}  // namespace fp8d::cli
