// What the parts of the text report are built with.
#pragma once

#include <fmt/format.h>

#include <map>
#include <set>

#include "io/text.h"
#include "numerics/names.h"

namespace fp8check {

// A line of a short report aims to be no longer.
constexpr size_t kLineWidth = 120;

class Lines {
 public:
  template <class... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    text_ +=
        printable(shortened(fmt::format(format, std::forward<Args>(args)...), kLongestLine)) + '\n';
  }
  void append(const std::string& lines) { text_ += lines; }
  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  static constexpr size_t kLongestLine = 4000;

  std::string text_;
};

using Cases = std::vector<const Verdict*>;

// Those that a known-failures file names are apart from the rest.
Cases with_status(const Report& report, Status status, bool known = false);

// The distinct, non-empty values of a field; and the same with commas between them.
std::set<std::string> distinct(const Report& report, std::string Verdict::*field);
std::string values_of(const Report& report, std::string Verdict::*field);

// How many cases each schedule reproduced. Cases that name a quantization recipe are left out.
std::map<std::string, size_t> count_by_schedule(const Cases& cases);

// Such as "a, b and 3 more".
std::string first_few(const Names& names, size_t most);

// The first case's name and row, and how many follow it.
std::string first_of(const Cases& cases);

}  // namespace fp8check
