#include "sweep/tables/table.h"

#include "core/contract.h"
#include "sweep/tables/readers.h"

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
      source.refuse(source.line_at(start), "'{:.7}' is a leftover merge-conflict marker", line);
    }
    start = end + 1;
  }
}

// A model's config, or else Triton configs.
tables::Rows read_json_table(const Source& saved) {
  std::string text;
  try {
    text = strict_json(saved.text);
  } catch (const Error& error) {
    saved.refuse(1, "{}", error.what());
  }
  const Source source{text, saved.file, saved.settings, saved.warnings};
  const tables::Json whole = parse_json(source);
  if (!whole.is_object()) source.refuse(1, "it must be a JSON object");
  if (whole.contains("hidden_size") || whole.contains("model_type") ||
      !language_model_key(whole).empty()) {
    return read_model_config(source, whole);
  }
  if (whole.contains("quantization") || whole.contains("weight_map")) {
    source.refuse(1, "it gives no layer's shape: name the model's config.json, which is beside it");
  }
  return read_triton_configs(source);
}

// The row's shape, for another operation than its table's.
void run_as(const Source& source, const Operation& operation, TuningRow& row) {
  const bool takes_batch = operation.signature().dimensions.front().is_batch;
  if (!operation.is_matrix_product() || !row.is_matrix_product() ||
      (row.is_batched() && !takes_batch)) {
    source.refuse(row.origin.line, "--kernel {} takes {}, which is not this row's shape",
                  operation.name(), fmt::join(operation.dimensions(), "x"));
  }
  row.forget_kernel();
  row.kernel = operation.name();
  row.keys = row.is_batched() ? Keys{{"batched", "true"}} : Keys();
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
  TuningTable table;
  const Source source{text, file, settings, table.warnings};
  if (text.size() > kMostBytes) source.refuse(1, "it is over 64 MiB, which no table is");
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    source.refuse(1, "it is UTF-16: save it as UTF-8");
  }
  refuse_conflict_markers(source);
  const size_t first = text.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) source.refuse(1, "the file is empty");
  const bool json = text[first] == '{' || lower_case(file).ends_with(".json");
  table.rows = json ? read_json_table(source) : read_aiter_csv(source);
  for (TuningRow& row : table.rows) {
    if (!settings.kernel.empty() && row.kernel != settings.kernel) {
      run_as(source, find_operation(settings.kernel), row);
    }
    row.name += fmt::format("-{}", shape_text(row.shape));
  }
  return table;
}

TuningTable read_tables(const std::vector<std::string>& files, const TableSettings& settings) {
  TuningTable all;
  std::map<std::string, int> uses;
  std::map<std::string, size_t> lookups;
  for (const std::string& file : files) {
    TuningTable table = parse_table(bytes_of(map_file(file)), file, settings);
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
