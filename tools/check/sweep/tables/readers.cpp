#include "sweep/tables/readers.h"

#include <charconv>
#include <cmath>

namespace fp8check::tables {
namespace {

// 1.024E+03 has all of its digits, but a spreadsheet may have rounded 1.02E+03, which gives -1.
double with_exponent(std::string_view cell) {
  const size_t mark = cell.find_first_of("eE");
  double value = 0;
  if (mark == std::string_view::npos ||
      std::from_chars(cell.data(), cell.data() + cell.size(), value).ptr !=
          cell.data() + cell.size()) {
    return -1;
  }
  const size_t digits = mark - (cell.find('.') < mark ? 1 : 0);
  return value < std::pow(10.0, static_cast<double>(digits)) ? value : -1;
}

}  // namespace

std::string Source::stem() const { return std::filesystem::path(file).stem(); }

int64_t Source::line_at(size_t offset) const {
  int64_t line = 1;
  for (size_t i = 0; i < std::min(offset, text.size()); ++i) line += line_end_at(text, i) == 1;
  return line;
}

int64_t Source::line_of(const std::string& key, size_t offset) const {
  const size_t found = text.find('"' + key + '"', offset);
  return found == std::string_view::npos ? 1 : line_at(found);
}

int64_t Source::number(int64_t line, std::string_view name, std::string_view cell,
                       int64_t least) const {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  const std::string_view rest = cell.substr(end - cell.data());
  if (error == std::errc()) {
    const bool plain = rest.empty() || rest == ".0" || rest == ".00";
    const double exact = plain ? static_cast<double>(value) : with_exponent(cell);
    if (exact >= static_cast<double>(least) && exact <= INT32_MAX && exact == std::floor(exact)) {
      return static_cast<int64_t>(exact);
    }
  }
  const bool grouped = rest.size() >= 4 && (rest[0] == '.' || rest[0] == ',');
  refuse(line, "{} is '{:.40}', but must be a whole number from {} to 2^31-1{}", name, cell, least,
         grouped ? ", with no mark between thousands" : "");
}

size_t line_end_at(std::string_view text, size_t offset) {
  if (text.substr(offset).starts_with("\r\n")) return 2;
  return offset < text.size() && (text[offset] == '\n' || text[offset] == '\r') ? 1 : 0;
}

Names split(std::string_view text, std::string_view separators) {
  Names parts(1);
  for (const char letter : text) {
    if (separators.find(letter) == std::string_view::npos) {
      parts.back() += letter;
    } else {
      parts.emplace_back();
    }
  }
  return parts;
}

std::string text_of(const Json& value) {
  return value.is_string() ? value.get<std::string>() : value.dump();
}

Json parse_json(const Source& source, const Json::parser_callback_t& callback) {
  try {
    return Json::parse(source.text, callback);
  } catch (const Json::exception& error) {
    const auto* located = dynamic_cast<const Json::parse_error*>(&error);
    const std::string_view what = error.what();
    source.refuse(source.line_at(located != nullptr ? located->byte - 1 : 0),
                  "it is not JSON:{:.200}", what.substr(what.find(':') + 1));
  }
}

std::vector<int64_t> thinned(const std::vector<int64_t>& values) {
  constexpr size_t kFew = 16;
  constexpr size_t kKept = 8;
  if (values.size() <= kFew) return values;
  std::vector<int64_t> kept;
  for (size_t i = 0; i < kKept; ++i) kept.push_back(values[i * (values.size() - 1) / (kKept - 1)]);
  return kept;
}

void check_split(const Source& source, const TuningRow& row, int64_t splits, int64_t tile) {
  const int64_t k = row.shape.back();
  if (splits <= 1 || k % (splits * tile) == 0) return;
  source.warn(row.origin.line, "{} splits do not divide K = {} into whole tiles of {}", splits, k,
              tile);
}

}  // namespace fp8check::tables
