#include "supports.h"

#include <fmt/format.h>

#include <charconv>
#include <utility>

#include "names.h"

namespace fp8check::cli {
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
  bool valid = read(range.multiple);
  if (skip("..")) {
    range.min = std::exchange(range.multiple, 1);
    valid = valid && read(range.max) && (!skip("/") || read(range.multiple));
  }
  if (valid && rest.empty()) return range;
  throw Error(fmt::format(
      "supports {}={}: expected strided, nan, or a dimension with MULTIPLE, MIN..MAX or "
      "MIN..MAX/MULTIPLE",
      name, text));
}

}  // namespace

Supports parse_supports(const Keys& limits) {
  Supports supports;
  for (const auto& [name, text] : limits) {
    if (name == "strided" || name == "nan") {
      (name == "nan" ? supports.nan : supports.strided) =
          find_name("value of " + name, text, {"false", "true"}) == 1;
    } else {
      supports.dimensions[name] = parse_range(name, text);
    }
  }
  return supports;
}

}  // namespace fp8check::cli
