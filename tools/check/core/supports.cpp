#include "core/supports.h"

#include <fmt/format.h>

#include <cctype>
#include <charconv>
#include <cmath>
#include <utility>

#include "core/magnitude.h"
#include "core/plan.h"
#include "numerics/names.h"

namespace fp8check {
namespace {

Range parse_range(const std::string& name, const std::string& text) {
  std::string_view rest = text;
  const auto skip = [&](std::string_view mark) {
    const bool found = rest.starts_with(mark);
    if (found) rest.remove_prefix(mark.size());
    return found;
  };
  const auto read = [&](int64_t& number) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), number);
    rest.remove_prefix(end - rest.data());
    return error == std::errc();
  };
  Range range;
  const auto read_maximum = [&] {
    if (rest.empty() || std::isalpha(static_cast<unsigned char>(rest.front())) == 0) {
      return read(range.max);
    }
    range.at_most = rest.substr(0, rest.find_first_of(",/"));
    skip(range.at_most);
    return !skip(",") || read(range.max);
  };
  bool valid = read(range.multiple);
  if (skip("..")) {
    range.min = std::exchange(range.multiple, 1);
    valid = valid && read_maximum() && (!skip("/") || read(range.multiple));
  }
  if (valid && rest.empty()) return range;
  throw Error(fmt::format(
      "supports {}={}: expected a dimension with MULTIPLE, MIN..MAX or MIN..MAX/MULTIPLE, "
      "where MAX may name another dimension, as in Sq=1..Sk; or "
      "strided or nan with true or false; or magnitude with a number; or a kind of probe with "
      "false",
      name, text));
}

double parse_magnitude(const std::string& text) {
  double limit = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), limit);
  if (error != std::errc() || end != text.data() + text.size()) {
    throw Error(fmt::format("supports magnitude={}: expected a number, such as 1e4", text));
  }
  check_magnitude(limit);
  return limit;
}

bool is_flag(const std::string& name) { return name == "strided" || name == "nan"; }

bool is_bounded(const Range& range) {
  return range.min > Range().min || range.max < Range().max || !range.at_most.empty();
}

std::string maximum_of(const Range& range) {
  if (range.at_most.empty()) return std::to_string(range.max);
  return range.max < Range().max ? fmt::format("{},{}", range.at_most, range.max) : range.at_most;
}

}  // namespace

bool is_waiver(const std::string& name, const std::string& text) {
  return text == "false" && !is_flag(name);
}

Supports parse_supports(const Keys& limits) {
  Supports supports;
  for (const auto& [name, text] : limits) {
    if (is_flag(name)) {
      const bool takes = find_name("value of " + name, text, {"false", "true"}) == 1;
      (name == "nan" ? supports.nan : supports.strided) = takes;
      if (name == "strided") supports.promises_strides = takes;
    } else if (name == "magnitude") {
      supports.magnitude = parse_magnitude(text);
    } else if (is_waiver(name, text)) {
      supports.waived.insert(name);
    } else {
      supports.dimensions[name] = parse_range(name, text);
    }
  }
  return supports;
}

int64_t fit_sequence_length(int64_t length, const Range& range) {
  return length == 0 && !is_bounded(range) ? 0 : fit_length(length, range);
}

Keys limits_of(const Supports& supports) {
  Keys limits;
  for (const auto& [name, range] : supports.dimensions) {
    const bool bounded = is_bounded(range);
    std::string& text = limits[name];
    if (bounded)
      text = fmt::format("{}..{}{}", range.min, maximum_of(range), range.multiple > 1 ? "/" : "");
    if (!bounded || range.multiple > 1) text += std::to_string(range.multiple);
  }
  if (!supports.strided || supports.promises_strides) {
    limits["strided"] = supports.strided ? "true" : "false";
  }
  if (!supports.nan) limits["nan"] = "false";
  if (std::isfinite(supports.magnitude)) limits["magnitude"] = fmt::to_string(supports.magnitude);
  for (const std::string& probe : supports.waived) limits[probe] = "false";
  return limits;
}

}  // namespace fp8check
