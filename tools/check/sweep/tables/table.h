// Tuning tables and model configs, as lists of things to test. docs/sweep.md gives the formats.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "fp8check/case.h"
#include "fp8check/report.h"
#include "numerics/names.h"

namespace fp8check {

struct TableSettings {
  std::string kernel;    // the operation to run, if not the table's own
  int64_t tp = 1;        // how many GPUs share a model's layers
  bool between = false;  // whether to fill in TuningRow::between
};

struct TuningRow {
  std::string name;  // the same wherever the row stands in its file
  TableRow origin;
  std::string kernel;
  Shape shape;
  Names dimensions{"M", "N", "K"};  // of the shape, since no operation may have this kernel
  Keys keys;                  // what the row says of any kernel for it; e4m3 is the arch's own
  int64_t atomic_splits = 1;  // slices of K that its own kernel adds in the output's type
  Keys tuning;
  std::string arch;              // that it was tuned on, if that is known
  bool arch_from_count = false;  // of compute units, which tells only AMD's GPUs apart
  std::string aiter_adapter;     // the one that reads its table
  std::string unsupported;       // why no operation can judge it
  std::string lookup;            // what the library finds it by
  std::vector<int64_t> between;  // other M that the library sends to it

  [[nodiscard]] bool has(std::string_view dimension) const {
    return std::ranges::count(dimensions, dimension) > 0;
  }
  [[nodiscard]] int64_t length(std::string_view dimension) const {
    return shape.at(axis(dimension));
  }
  int64_t& m() { return shape.at(axis("M")); }
  [[nodiscard]] size_t axis(std::string_view dimension) const {
    return std::ranges::find(dimensions, dimension) - dimensions.begin();
  }

  // Leaves a shape that any kernel may run.
  void forget_kernel() {
    origin.kernel_name.clear();
    tuning.clear();
    atomic_splits = 1;
  }
};

struct TuningTable {
  std::vector<TuningRow> rows;
  Names warnings;
};

// The file's name says what it is for. Throws an Error that gives the file, the line and the cause.
TuningTable parse_table(std::string_view text, const std::string& file,
                        const TableSettings& settings = {});

// Every file's rows, with a row for each M between them, and no name twice.
TuningTable read_tables(const std::vector<std::string>& files, const TableSettings& settings);

}  // namespace fp8check
