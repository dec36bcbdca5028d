// The reader of each format of table, and what they share.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "io/model_files.h"
#include "sweep/tables/table.h"

namespace fp8check::tables {

using Json = nlohmann::json;
using Rows = std::vector<TuningRow>;

// A file that is being read.
struct Source {
  std::string_view text;
  const std::string& file;
  const TableSettings& settings;
  Names& warnings;

  [[nodiscard]] std::string stem() const;
  [[nodiscard]] int64_t line_at(size_t offset) const;
  // Of the first JSON key with this name from the offset on, or else 1.
  [[nodiscard]] int64_t line_of(const std::string& key, size_t offset = 0) const;

  // Their messages start with the file and the line.
  template <class... Args>
  void warn(int64_t line, fmt::format_string<Args...> what, Args&&... args) const {
    const std::string message = fmt::format(what, std::forward<Args>(args)...);
    warnings.push_back(fmt::format("{}:{}: {}", file, line, message));
  }
  template <class... Args>
  [[noreturn]] void refuse(int64_t line, fmt::format_string<Args...> why, Args&&... args) const {
    std::string message = fmt::format(why, std::forward<Args>(args)...);
    std::erase(message, '\0');
    throw Error(fmt::format("{}:{}: {}", file, line, message));
  }

  // A whole number from `least` to 2^31-1, which may be written as 16.0 or 1.6E+01.
  [[nodiscard]] int64_t number(int64_t line, std::string_view name, std::string_view cell,
                               int64_t least = 1) const;
};

// The length of the line end at `offset`, or zero.
size_t line_end_at(std::string_view text, size_t offset);

Names split(std::string_view text, std::string_view separators);

inline bool has(const Names& names, std::string_view name) {
  return std::ranges::count(names, name) > 0;
}

// A string without its quotes, or any other value as JSON.
std::string text_of(const Json& value);

// The source's text as JSON. `callback` is called for each key and value.
Json parse_json(const Source& source, const Json::parser_callback_t& callback = nullptr);

// All of a few values; of many, some from the least to the greatest.
std::vector<int64_t> thinned(const std::vector<int64_t>& values);

// Adds a warning unless each slice of K holds whole tiles.
void check_split(const Source& source, const TuningRow& row, int64_t splits, int64_t tile);

// A row of a CSV.
struct Record {
  int64_t line;
  Keys cells;  // by column
};

struct Csv {
  int64_t header_line;
  Names columns;
  std::vector<Record> records;
};

// The header is the first line that `is_header`. A column is spelled as in `known` if it differs
// only in case, spaces or underscores. Empty if there is no header. Throws Error.
std::optional<Csv> read_csv(const Source& source, const Names& known,
                            const std::function<bool(const Names& columns)>& is_header);

// How a model's linear layers are quantized, as the operation that judges them.
struct Scheme {
  std::string name;    // such as "e4m3 weights per channel with e4m3 activations per token"
  std::string kernel;  // empty if no operation fits
  Keys keys;
};

struct Schemes {
  std::vector<Scheme> layers;   // more than one in a model of mixed precision
  std::vector<Scheme> experts;  // of the routed ones
};

// From a config.json and the files beside it. It warns of what is guessed or not followed.
Schemes read_schemes(const Source& source, const Json& whole, const Json& language_model);

Rows read_aiter_csv(const Source& source);
Rows read_triton_configs(const Source& source);  // aiter's or vLLM's, by the file's name
Rows read_model_config(const Source& source, const Json& whole);

}  // namespace fp8check::tables
