// A file that lists the cases that are expected to fail: see docs/ci.md.
#pragma once

#include <string_view>

#include "fp8check/report.h"

namespace fp8check {

class KnownFailures {
 public:
  KnownFailures() = default;

  // Throws an Error that gives the file and the line.
  KnownFailures(std::string_view text, const std::string& file);

  // Sets `known` anew: on the failures that the entries list, and on the passes of an entry that
  // names no failure. If the report is not `whole`, a pattern's failures may be among the missing
  // cases.
  void apply(Report& report, bool whole) const;

  // Whether the entries list all that went wrong in this case.
  [[nodiscard]] bool expects(Verdict failed) const;

 private:
  struct Entry {
    std::string label;  // its place and its text
    std::string pattern;
    std::string arch{};
    std::string path{};  // a pattern too
    std::vector<std::string> faults{};
    bool flaky = false;

    void qualify(const std::string& word);
    [[nodiscard]] bool names(const Verdict& verdict) const;
  };

  void excuse(Verdict& failed) const;

  std::vector<Entry> entries_;
};

}  // namespace fp8check
