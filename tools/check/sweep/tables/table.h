// Tuning tables and model configs, as lists of things to test. docs/ci.md lists the formats.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/operation.h"

namespace fp8check {

inline std::string value_or(const Keys& keys, const std::string& name,
                            const std::string& usual = "") {
  const auto found = keys.find(name);
  return found == keys.end() ? usual : found->second;
}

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
  // Its signature names the shape's dimensions, even if `kernel` is not an operation.
  const Operation* shaped_as = &find_operation("a8w8");
  Keys keys;                  // what the row says of any kernel for it; e4m3 is the arch's own
  int64_t atomic_splits = 1;  // slices of K that its own kernel adds in the output's type
  Keys tuning;
  std::string arch;              // that it was tuned on, if that is known
  bool arch_from_count = false;  // of compute units, which tells only AMD's GPUs apart
  std::string aiter_adapter;     // the one that reads its table
  std::string unsupported;       // why no operation can judge it
  std::string lookup;            // what the library finds it by
  std::vector<int64_t> between;  // other M that the library sends to it

  [[nodiscard]] bool is_matrix_product() const { return shaped_as->is_matrix_product(); }
  [[nodiscard]] bool is_batched() const {
    return shaped_as->signature().dimensions_of(shape).front().is_batch;
  }
  [[nodiscard]] int64_t length(std::string_view dimension) const {
    return shaped_as->signature().length_in(shape, dimension);
  }
  int64_t& m() { return shape.at(is_batched() ? 1 : 0); }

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
