// The command line, parsed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check::cli {

enum class Command : uint8_t {
  check,
  gen,
  verify,
  run,
  reference,
  list,
  golden_check,
  golden_regen,
  sweep,
  merge,
  probe,
  selftest
};

struct Options {
  Command command = Command::check;
  std::string program;
  Request request;
  std::vector<std::string> only;  // names of planned cases; none means all
  std::vector<std::string> paths;
  std::string backend = "auto";
  std::string plugin;
  std::string impl;
  std::string framework;  // of --impl
  std::string device;     // of --impl
  Keys supports;          // as typed; `request` has them parsed
  std::string out;
  std::string json;
  std::string golden = "golden";
  int threads = 0;
  std::string junit;
  std::string html;
  std::string summary;                         // a Markdown file to append to
  std::string known_failures;                  // a file
  std::string failures = "fp8check-failures";  // where shrunk cases go; empty for nowhere
  double timeout = 0;            // in seconds, for one call of a kernel; 0 for the default
  std::string profile;           // a file
  int64_t legal_cases = 10'000;  // of the self-test

  // Of a sweep.
  bool list = false;
  bool between = false;
  bool shapes_only = false;
  int64_t tp = 1;
  std::optional<Shard> shard;
  std::string ray;     // an address
  int64_t shards = 0;  // on Ray; 0 for one on each GPU

  // Whether the command ends with a report of verdicts.
  [[nodiscard]] bool makes_report() const;

  // The arguments that choose this command's cases and its subject, without the program's name.
  // `files` stand for its paths.
  [[nodiscard]] std::vector<std::string> arguments(const std::vector<std::string>& files) const;

  // The command that runs one planned case, or judges one file, again.
  [[nodiscard]] std::string repeating(const std::string& name_or_file) const;
};

// The word, quoted if need be.
std::string for_shell(const std::string& word);

// Empty if there is nothing more to do, as after --help. Throws Error.
std::optional<Options> parse_options(const std::vector<std::string>& arguments);

}  // namespace fp8check::cli
