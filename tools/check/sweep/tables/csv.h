// Tables of cells, as programs, spreadsheets and people save them.
#pragma once

#include <functional>
#include <optional>

#include "sweep/tables/source.h"

namespace fp8check::tables {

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

}  // namespace fp8check::tables
