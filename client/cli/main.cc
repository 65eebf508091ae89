#include <CLI/CLI.hpp>
#include <array>
#include <functional>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/status/status.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/cli/commands/commands.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kUsageError = 2;

// Adds an option that takes one of `choices`, in either case, and hands it to `set`.
CLI::Option* AddChoice(CLI::App& command, const std::string& name, const std::string& description,
                       const std::vector<std::string>& choices,
                       const std::function<void(const std::string&)>& set) {
  return command.add_option_function<std::string>(name, set, description)
      ->transform(CLI::IsMember(choices, CLI::ignore_case))
      ->option_text(absl::StrJoin(choices, "|"));
}

// The same for enumerators, by their names. `to` is an Enum or an optional one.
template <typename Enum, size_t kCount, typename Target>
CLI::Option* AddEnum(CLI::App& command, const std::string& name, const std::string& description,
                     const std::array<Enum, kCount>& values, Target& to) {
  std::vector<std::string> choices;
  choices.reserve(kCount);
  for (const Enum value : values) choices.emplace_back(Name(value));
  return AddChoice(command, name, description, choices, [values, &to](const std::string& choice) {
    const Enum value = *Named(choice, values);
    to = value;
  });
}

std::string RefuseEmpty(const std::string& value) { return value.empty() ? "is empty" : ""; }

void AddGlobalOptions(CLI::App& app, GlobalOptions& global) {
  CLI::Option* server =
      app.add_option("--server", global.server, "HOST:PORT or unix:PATH; default: an embedded one")
          ->type_name("ADDR")
          // An unset shell variable must not select the embedded server in silence.
          ->check(RefuseEmpty);
  app.add_option("--device", global.device, "The embedded server's: auto (default), cpu or cuda:N")
      ->type_name("DEVICE")
      ->excludes(server);
  AddEnum(app, "--transport", "How tensors reach --server; default: auto", client::kTransports,
          global.transport)
      ->needs(server);
  app.add_flag("--tls", global.tls, "Use TLS; each of the next three implies it")->needs(server);
  const auto add_file = [&](const char* name, std::string& path, const char* help) {
    app.add_option(name, path, help)->type_name("FILE")->needs(server)->check(RefuseEmpty);
  };
  add_file("--tls-ca-file", global.tls_files.ca_file,
           "The authorities that sign the server's certificate");
  add_file("--tls-cert-file", global.tls_files.cert_file, "This client's certificate");
  add_file("--tls-key-file", global.tls_files.key_file, "That certificate's key");
  add_file("--token-file", global.token_file, "A file that holds a bearer token");
  app.add_flag("--json", global.json, "Print JSON instead of tables");
  app.set_version_flag("--version", "fp8ctl " FP8D_VERSION);
}

CLI::App* AddSessions(CLI::App& app, SessionsArgs& args) {
  CLI::App* command = app.add_subcommand("sessions", "List sessions, or show one's scaling slots");
  CLI::Option* id = command->add_option("ID", args.id, "The session to show")->type_name("");
  command->add_option("--slot", args.slots, "Show only this slot, with its whole history")
      ->type_name("NAME")
      ->allow_extra_args(false)
      ->needs(id);
  return command;
}

CLI::App* AddQuantize(CLI::App& app, QuantizeArgs& args, bool& compare) {
  CLI::App* command = app.add_subcommand("quantize", "Cast a file's float tensors to FP8");
  command->add_option("IN", args.input, "A .safetensors or .npy file")->type_name("")->required();
  CLI::Option* output =
      command->add_option("OUT", args.output, "The .safetensors file to write")->type_name("");
  AddEnum(*command, "--format", "Default: e4m3",
          std::array{client::Format::kE4M3, client::Format::kE5M2}, args.format);
  AddEnum(*command, "--granularity", "The values that share a scale; default: tensor",
          client::kGranularities, args.granularity);
  command->add_flag("--pow2", args.pow2, "Round scales down to powers of two");
  command->add_flag("--compare", compare, "Write nothing; print each tensor's loss by recipe")
      ->excludes(output);
  command->callback([&] {
    if (!compare && args.output.empty()) throw CLI::RequiredError("OUT, or --compare,");
  });
  return command;
}

CLI::App* AddDequantize(CLI::App& app, DequantizeArgs& args) {
  CLI::App* command = app.add_subcommand("dequantize", "Restore a quantized file's tensors");
  command->add_option("IN", args.input, "A file from quantize")->type_name("")->required();
  command->add_option("OUT", args.output, "A .safetensors file, or .npy for a single tensor")
      ->type_name("")
      ->required();
  AddChoice(*command, "--dtype", "Default: each tensor's original type", {"fp32", "bf16", "fp16"},
            [&](const std::string& name) { args.type = ElementType::FromName(name); });
  return command;
}

void AddDirectory(CLI::App& command, const char* name, std::string& path, const char* help) {
  command.add_option(name, path, help)->type_name("")->required()->check(RefuseEmpty);
}

CLI::App* AddConvert(CLI::App& app, ConvertArgs& args) {
  CLI::App* command = app.add_subcommand("convert", "Make a checkpoint that engines load as FP8");
  AddDirectory(*command, "IN_DIR", args.input,
               "A Hugging Face model: its directory, or its name in the cache");
  AddDirectory(*command, "OUT_DIR", args.output, "A new directory, or an unfinished one to resume");
  AddEnum(*command, "--scheme",
          "The values that share a scale, or bf16 to go back; default: channel, if that loads",
          kSchemes, args.scheme);
  const auto add_patterns = [&](const char* name, std::vector<std::string>& to, const char* help) {
    return command->add_option(name, to, help)->option_text("GLOB")->allow_extra_args(false);
  };
  add_patterns("--skip", args.skip, "Leave these as they are, as in down_proj or 'layers.0.*'");
  add_patterns("--only", args.only, "Convert only these linear weights; both may be repeated");
  command->add_flag("--engines-only", args.engines_only,
                    "Also convert weights that vLLM and SGLang read, and transformers does not");
  command->add_option("--model-table", args.model_table, "Use this table of model types")
      ->option_text("FILE");
  command->add_flag("--separate-scales", args.separate_scales,
                    "With --scheme tensor, share no scale among q, k and v or gate and up");
  command->add_option("--tp", args.tensor_parallel, "Warn of blocks that N ranks would cut")
      ->check(CLI::Range(1, 1 << 16))
      ->option_text("N");
  command->add_flag("--dry-run", args.dry_run, "Write nothing; print the plan and the sizes");
  command->add_flag("--no-sync", args.no_sync, "Do not wait for the disk, as cp does not");
  command->callback([&args, command] {
    args.scheme_is_given = command->count("--scheme") > 0;
    if (args.scheme == Scheme::kBf16 && !(args.skip.empty() && args.only.empty())) {
      throw CLI::ValidationError("--scheme bf16 converts every weight, so it takes no patterns");
    }
    if (args.engines_only && args.scheme != Scheme::kChannel && args.scheme != Scheme::kTensor) {
      throw CLI::RequiresError("--engines-only", "--scheme channel or tensor");
    }
    if (args.separate_scales && args.scheme != Scheme::kTensor) {
      throw CLI::RequiresError("--separate-scales", "--scheme tensor");
    }
  });
  return command;
}

CLI::App* AddVerify(CLI::App& app, VerifyArgs& args) {
  CLI::App* command = app.add_subcommand("verify", "Check an FP8 checkpoint against its source");
  AddDirectory(*command, "IN_DIR", args.source, "The original model");
  AddDirectory(*command, "OUT_DIR", args.converted, "The FP8 one, from any tool");
  command->add_option("--min-sqnr", args.min_sqnr_db, "The least for any tensor; default: 20")
      ->option_text("DB");
  command->add_flag("--calibrated", args.calibrated,
                    "Allow values more than one FP8 step from the source, as GPTQ leaves them");
  return command;
}

CLI::App* AddProfile(CLI::App& app, ProfileArgs& args) {
  CLI::App* command = app.add_subcommand("profile", "Time a model's training step beside bf16");
  AddEnum(*command, "--model", "Required", kModels, args.model)->required();
  AddEnum(*command, "--recipe", "Default: delayed", client::kRecipes, args.recipe);
  const std::array scalings = {client::Scaling::kDelayed, client::Scaling::kDynamic};
  const std::string as_recipe = "Default: as the recipe says";
  AddEnum(*command, "--input-scaling", as_recipe, scalings, args.options.input_scaling);
  AddEnum(*command, "--weight-scaling", as_recipe, scalings, args.options.weight_scaling);
  AddEnum(*command, "--grad-scaling", as_recipe, scalings, args.options.grad_output_scaling);
  command->add_flag_callback(
      "--no-guard", [&] { args.options.guard = false; },
      "Let a delayed scale that does not fit saturate, with no recast");
  const auto add_count = [&](const std::string& name, auto& to, const std::string& description) {
    command->add_option(name, to, description)->check(CLI::Range(1, 1 << 24))->option_text("N");
  };
  add_count("--tokens", args.tokens, "The input's rows; default on a GPU: 8192");
  add_count("--width", args.width, "The input's columns; default on a GPU: 4096");
  add_count("--hidden", args.hidden, "The hidden features; default on a GPU: 14336");
  add_count("--steps", args.steps, "The steps to time; default: 20");
  command->add_option("--trace", args.trace, "Write a trace that Perfetto opens")
      ->type_name("FILE")
      ->check(RefuseEmpty);
  return command;
}

int Main(int argc, char** argv) {
  CLI::App app(
      "Quantizes files and checkpoints to FP8, profiles layers, and shows what a server is doing.",
      "fp8ctl");
  // Subcommands inherit both, so that the global options can follow them.
  app.fallthrough();
  app.footer("These options go before or after the subcommand.");
  app.require_subcommand(0, 1);

  GlobalOptions global;
  SessionsArgs sessions_args;
  QuantizeArgs quantize_args;
  DequantizeArgs dequantize_args;
  ConvertArgs convert_args;
  VerifyArgs verify_args;
  ProfileArgs profile_args;
  bool compare = false;
  AddGlobalOptions(app, global);
  const std::pair<const CLI::App*, std::function<absl::Status()>> commands[] = {
      {app.add_subcommand("info", "Show the server's version, transport, devices and limits"),
       [&] { return RunInfo(global); }},
      {app.add_subcommand("health", "Succeed if --server is serving"),
       [&] { return RunHealth(global); }},
      {AddSessions(app, sessions_args), [&] { return RunSessions(global, sessions_args); }},
      {AddQuantize(app, quantize_args, compare),
       [&] { return (compare ? RunCompare : RunQuantize)(global, quantize_args); }},
      {AddDequantize(app, dequantize_args), [&] { return RunDequantize(global, dequantize_args); }},
      {AddConvert(app, convert_args), [&] { return RunConvert(global, convert_args); }},
      {AddVerify(app, verify_args), [&] { return RunVerify(global, verify_args); }},
      {AddProfile(app, profile_args), [&] { return RunProfile(global, profile_args); }}};
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    PrintError(absl::StrCat(absl::StripPrefix(error.what(), "fp8ctl: "), " (see --help)"));
    return kUsageError;
  }

  // Every failure of gRPC or of the embedded server reaches the user as a status.
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  for (const auto& [command, run] : commands) {
    if (!command->parsed()) continue;
    absl::Status status = run();
    if (!std::cout.flush()) status.Update(absl::DataLossError("cannot write to stdout"));
    if (status.ok()) return 0;
    PrintError(status.message());
    return kFailure;
  }
  std::cerr << app.help();
  return kUsageError;
}

}  // namespace
}  // namespace fp8d::cli

int main(int argc, char** argv) { return fp8d::cli::Main(argc, argv); }
