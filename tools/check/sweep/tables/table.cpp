#include "sweep/tables/table.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/operation.h"
#include "io/file.h"
#include "sweep/tables/source.h"

namespace fp8check {
namespace {

using tables::Source;

constexpr size_t kMostBytes = 64 << 20;

void refuse_conflict_markers(const Source& source) {
  const std::string_view text = source.text;
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.find_first_of("\r\n", start), text.size());
    const std::string_view line = text.substr(start, end - start);
    const size_t marks = std::min(line.find_first_not_of(text[start]), line.size());
    if (marks == 7 && std::string_view("<=>|").find(line[0]) != std::string_view::npos) {
      source.refuse(source.line_at(start),
                    fmt::format("'{:.7}' is a leftover merge-conflict marker", line));
    }
    start = end + 1;
  }
}

// The row's shape, for another operation than its table's.
void run_as(const Source& source, const Operation& operation, TuningRow& row) {
  const bool takes_batch = std::ranges::count(operation.dimensions(), "B") > 0;
  if (!operation.is_matrix_product() || !row.has("K") || (row.has("B") && !takes_batch)) {
    source.refuse(row.origin.line,
                  fmt::format("--kernel {} takes {}, which is not this row's shape",
                              operation.name(), fmt::join(operation.dimensions(), "x")));
  }
  row.forget_kernel();
  row.kernel = operation.name();
  row.keys = row.has("B") ? Keys{{"batched", "true"}} : Keys();
  row.aiter_adapter = row.unsupported = "";
}

std::string duplicate_warning(const TuningRow& first, const TuningRow& row) {
  const bool same_file = first.origin.file == row.origin.file;
  // aiter drops a row of a GEMM's CSV that is the same in every cell, and raises for any other.
  const bool fatal = same_file && row.tuning.contains("kernelId") && row.tuning != first.tuning;
  return fmt::format(
      "{}:{}: a duplicate of {}{}{}{}", row.origin.file, row.origin.line,
      same_file ? "line " : first.origin.file + ':', first.origin.line,
      first.origin.kernel_name == row.origin.kernel_name ? "" : ", with another kernel",
      fatal ? "; aiter cannot load a table with both" : "");
}

}  // namespace

TuningTable parse_table(std::string_view text, const std::string& file,
                        const TableSettings& settings) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  const Source source{text, file, settings};
  if (text.size() > kMostBytes) source.refuse(1, "it is over 64 MiB, which no table is");
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    source.refuse(1, "it is UTF-16: save it as UTF-8");
  }
  refuse_conflict_markers(source);
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) source.refuse(1, "the file is empty");
  const bool json = text[first] == '{' || lower_case(file).ends_with(".json");
  TuningTable table = json ? read_json_table(source) : read_aiter_csv(source);
  for (TuningRow& row : table.rows) {
    if (!settings.kernel.empty() && row.kernel != settings.kernel) {
      run_as(source, find_operation(settings.kernel), row);
    }
    row.name += fmt::format("-{}", fmt::join(row.shape, "x"));
  }
  return table;
}

TuningTable read_tables(const std::vector<std::string>& files, const TableSettings& settings) {
  TuningTable all;
  std::map<std::string, int> uses;
  std::map<std::string, size_t> lookups;
  for (const std::string& file : files) {
    const Tensor bytes = map_file(file);
    TuningTable table = parse_table(bytes_of(bytes), file, settings);
    all.warnings.insert(all.warnings.end(), table.warnings.begin(), table.warnings.end());
    if (table.rows.empty()) all.warnings.push_back(file + ": it has no rows");
    for (TuningRow& row : table.rows) {
      if (!row.tuning.empty()) row.tuning["file"] = std::filesystem::absolute(file);
      if (const auto [first, fresh] = lookups.try_emplace(row.lookup, all.rows.size()); !fresh) {
        all.warnings.push_back(duplicate_warning(all.rows[first->second], row));
      }
      if (const int use = ++uses[row.name]; use > 1) row.name += fmt::format("-{}", use);
      all.rows.push_back(row);
      for (const int64_t m : row.between) {
        TuningRow& other = all.rows.emplace_back(row);
        other.name += fmt::format("-at-{}", m);
        other.m() = m;
      }
    }
  }
  return all;
}

}  // namespace fp8check
