// The command line, parsed.
#pragma once

#include <optional>

#include "sweep/sweep.h"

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

struct Options : RunOptions {
  Command command = Command::check;
  Names paths;
  std::string out;
  std::string golden = "golden";
  int threads = 0;
  bool verbose = false;
  int64_t legal_cases = 10'000;  // of the self-test

  std::string json;
  std::string junit;
  std::string html;
  std::string summary;         // a Markdown file to append to
  std::string known_failures;  // a file

  SweepOptions sweep;
  bool list = false;
  std::string ray;     // an address
  int64_t shards = 0;  // on Ray; 0 for one on each GPU
};

// Empty if there is nothing more to do, as after --help. Throws Error.
std::optional<Options> parse_options(const Names& arguments);

}  // namespace fp8check::cli
