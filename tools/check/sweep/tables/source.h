// What the readers of each format share.
#pragma once

#include "sweep/tables/table.h"

namespace fp8check::tables {

struct Source {
  std::string_view text;
  const std::string& file;
  const TableSettings& settings;

  [[nodiscard]] std::string stem() const;
  [[nodiscard]] int64_t line_at(size_t offset) const;
  // Of the first JSON key with this name from the offset on, or else 1.
  [[nodiscard]] int64_t line_of(const std::string& key, size_t offset = 0) const;
  [[nodiscard]] std::string say(int64_t line, std::string_view what) const;
  [[noreturn]] void refuse(int64_t line, std::string_view why) const;

  // A whole number from `least` to 2^31-1, which may be written as 16.0 or 1.6E+01.
  [[nodiscard]] int64_t number(int64_t line, std::string_view name, std::string_view cell,
                               int64_t least = 1) const;
};

// The length of the line end at `offset`, or zero.
size_t line_end_at(std::string_view text, size_t offset);

Names split(std::string_view text, std::string_view separators);

// All of a few values; of many, some from the least to the greatest.
std::vector<int64_t> thinned(const std::vector<int64_t>& values);

// Adds a warning unless each slice of K holds whole tiles.
void check_split(const Source& source, const TuningRow& row, int64_t splits, int64_t tile,
                 TuningTable& table);

TuningTable read_aiter_csv(const Source& source);
TuningTable read_json_table(const Source& saved);

}  // namespace fp8check::tables
