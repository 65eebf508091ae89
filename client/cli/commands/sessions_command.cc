#include <algorithm>
#include <iostream>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/commands/commands.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

constexpr std::string_view kNoServer =
    "sessions live on a running server, and none was named; give --server=ADDR";

std::string FormatSeconds(absl::Duration duration) {
  return absl::FormatDuration(absl::Ceil(duration, absl::Seconds(1)));
}

std::string StateName(const client::SessionInfo& session) {
  if (session.moving) return "moving";
  if (session.expired) return "expired";
  return session.paused ? "paused" : "live";
}

Report HealthReport(const client::OperandHealth& operand) {
  const std::optional<client::CastQuality>& quality = operand.quality;
  return {{"slot", operand.slot},
          {"sqnr_db", quality ? Report(quality->sqnr_db) : Report()},
          {"flushed_share", quality ? Report(quality->flushed_share) : Report()},
          {"amax", quality ? Report(quality->amax) : Report()},
          {"recasts", operand.recasts},
          {"nonfinite", operand.nonfinite}};
}

Report SessionReport(const client::SessionInfo& session) {
  return {{"id", session.id},
          {"label", session.label},
          {"state", StateName(session)},
          {"device", session.device},
          {"step", session.step},
          {"history_len", session.scaling.history_len},
          {"margin", session.scaling.margin},
          {"algorithm", client::Name(session.scaling.algorithm)},
          {"initial_scale", OrNull(session.scaling.initial_scale)},
          {"slot_count", session.slot_count},
          {"layer_count", session.layer_count},
          {"handle_count", session.handle_count},
          {"memory_bytes", session.memory_bytes},
          {"lease_seconds", absl::ToDoubleSeconds(session.lease)},
          {"expires_in_seconds", absl::ToDoubleSeconds(session.expires_in)}};
}

Report DetailsReport(const client::SessionDetails& details) {
  Report slots = Report::array();
  for (const client::SlotInfo& slot : details.slots) {
    slots.push_back({{"name", slot.name},
                     {"format", client::Name(slot.format)},
                     {"scale", OrNull(slot.scale)},
                     {"open_amax", slot.open_amax},
                     {"history", slot.history}});
  }
  Report layers = Report::array();
  for (const client::LayerInfo& layer : details.layers) {
    layers.push_back({{"name", layer.name},
                      {"recipe", client::Name(layer.recipe)},
                      {"guard", OrNull(GuardOf(layer.options))},
                      {"experts", layer.experts},
                      {"in_features", layer.in_features},
                      {"out_features", layer.out_features},
                      {"has_bias", layer.has_bias},
                      {"weight_version", layer.weight_version}});
  }
  Report health = Report::array();
  for (const client::OperandHealth& operand : details.health)
    health.push_back(HealthReport(operand));
  return {{"session", SessionReport(details.session)},
          {"slots", slots},
          {"layers", layers},
          {"health", health}};
}

void PrintSessions(const std::vector<client::SessionInfo>& sessions, bool json) {
  if (json) {
    Report list = Report::array();
    for (const client::SessionInfo& session : sessions) {
      list.emplace_back(SessionReport(session))["worst"] =
          session.worst ? HealthReport(*session.worst) : Report();
    }
    PrintReport({{"sessions", list}});
    return;
  }
  if (sessions.empty()) {
    std::cout << "no sessions\n";
    return;
  }
  Table table("lllrrrrrlrl");
  table.Add({"ID", "LABEL", "DEVICE", "STEP", "SLOTS", "LAYERS", "HANDLES", "MEMORY", "STATE",
             "EXPIRES IN", "WORST OPERAND"});
  for (const client::SessionInfo& session : sessions) {
    table.Add({session.id, session.label, session.device, absl::StrCat(session.step),
               absl::StrCat(session.slot_count), absl::StrCat(session.layer_count),
               absl::StrCat(session.handle_count), FormatBytes(session.memory_bytes),
               StateName(session), FormatSeconds(session.expires_in),
               session.worst ? session.worst->slot : "-"});
  }
  table.Print();
}

void PrintSlots(const std::vector<client::SlotInfo>& slots, bool whole_history) {
  constexpr size_t kRecent = 8;
  Table table("llrrl");
  table.Add({"SLOT", "FORMAT", "SCALE", "OPEN AMAX", "HISTORY (NEWEST LAST)"});
  for (const client::SlotInfo& slot : slots) {
    const size_t hidden =
        whole_history ? 0 : slot.history.size() - std::min(slot.history.size(), kRecent);
    table.Add({slot.name, std::string(client::Name(slot.format)),
               slot.scale ? absl::StrCat(*slot.scale) : "dynamic", absl::StrCat(slot.open_amax),
               absl::StrCat(hidden > 0 ? absl::StrCat("(", hidden, " older) ") : "",
                            absl::StrJoin(std::span(slot.history).subspan(hidden), " "))});
  }
  table.Print();
}

void PrintLayers(const std::vector<client::LayerInfo>& layers) {
  Table table("llrrlrl");
  table.Add({"LAYER", "RECIPE", "IN", "OUT", "BIAS", "VERSION", "GUARD"});
  for (const client::LayerInfo& layer : layers) {
    const std::string stack = layer.experts > 0 ? absl::StrCat(layer.experts, "x") : "";
    table.Add({layer.name, std::string(client::Name(layer.recipe)), absl::StrCat(layer.in_features),
               absl::StrCat(stack, layer.out_features), layer.has_bias ? "yes" : "no",
               absl::StrCat(layer.weight_version), std::string(GuardName(layer.options))});
  }
  table.Print();
}

void PrintHealth(const std::vector<client::OperandHealth>& operands) {
  Table table("lrrrrr");
  table.Add({"WORST OPERANDS", "SQNR", "FLUSHED", "AMAX", "RECASTS", "NONFINITE"});
  for (const auto& [slot, recasts, nonfinite, quality] : operands) {
    table.Add({slot, quality ? FormatSqnr(quality->sqnr_db) : "-",
               quality ? FormatShare(quality->flushed_share) : "-",
               quality ? absl::StrCat(quality->amax) : "-", absl::StrCat(recasts),
               absl::StrCat(nonfinite)});
  }
  table.Print();
}

void PrintDetails(const client::SessionDetails& details, bool named_slots) {
  const client::SessionInfo& session = details.session;
  const client::ScalingOptions& scaling = session.scaling;
  Table("ll")
      .Add({"session", session.id})
      .Add({"label", session.label})
      .Add({"device", session.device})
      .Add({"step", absl::StrCat(session.step)})
      .Add({"scaling", absl::StrCat(client::Name(scaling.algorithm), " of ", scaling.history_len,
                                    ", margin ", scaling.margin,
                                    scaling.initial_scale
                                        ? absl::StrCat(", initial scale ", *scaling.initial_scale)
                                        : "")})
      .Add({"handles", absl::StrCat(session.handle_count)})
      .Add({"memory", FormatBytes(session.memory_bytes)})
      .Add({"state", StateName(session)})
      .Add({session.expired ? "erased in" : "expires in", FormatSeconds(session.expires_in)})
      .Print();
  if (!details.slots.empty()) {
    std::cout << '\n';
    PrintSlots(details.slots, /*whole_history=*/named_slots);
  }
  if (!details.layers.empty() && !named_slots) {
    std::cout << '\n';
    PrintLayers(details.layers);
  }
  if (!details.health.empty() && !named_slots) {
    std::cout << '\n';
    PrintHealth(details.health);
  }
}

}  // namespace

absl::Status RunSessions(const GlobalOptions& global, const SessionsArgs& args) {
  if (!global.server) {
    if (args.id) return absl::NotFoundError(kNoServer);
    PrintNote(kNoServer);
    PrintSessions({}, global.json);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  if (!args.id) {
    ABSL_ASSIGN_OR_RETURN(const auto sessions,
                          endpoint.client.ListSessions(/*include_expired=*/true));
    PrintSessions(sessions, global.json);
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const auto details, endpoint.client.GetSession(*args.id, args.slots));
  if (global.json) {
    PrintReport(DetailsReport(details));
  } else {
    PrintDetails(details, /*named_slots=*/!args.slots.empty());
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
