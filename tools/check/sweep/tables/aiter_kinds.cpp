#include "sweep/tables/aiter_kinds.h"

#include <cctype>

namespace fp8check::tables {
namespace {

bool mentions(const std::string& text, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return text.find(part) != std::string::npos; });
}

// With each number as one #.
std::string pattern_of(const std::string& word) {
  std::string pattern;
  for (const char letter : word) {
    if (std::isdigit(static_cast<unsigned char>(letter)) == 0) {
      pattern += letter;
    } else if (!pattern.ends_with('#')) {
      pattern += '#';
    }
  }
  return pattern;
}

// aiter reads every file whose name holds KIND_tuned_gemm, whatever model is named around that. So
// any other word between the format and "tuned" makes another kind. Empty for any other name.
std::string kind_in_aiters_name(const std::string& stem) {
  const Names words = split(stem, "_");
  const auto tuned = std::ranges::find_if(
      words, [](const std::string& word) { return word == "tuned" || word == "untuned"; });
  if (words.end() - tuned < 2 || !has({"gemm", "bmm", "batched"}, tuned[1])) return "";
  Names kind;
  for (auto word = words.begin(); word != tuned; ++word) {
    const bool is_format = pattern_of(*word) == "a#w#" || (*word == "bf16" && word + 1 == tuned);
    if (is_format) kind.clear();
    if (is_format || !kind.empty()) kind.push_back(*word);
  }
  if (!kind.empty() && tuned[1] != "gemm") kind.emplace_back("batched");
  return fmt::to_string(fmt::join(kind, "_"));
}

// From the columns and some words: the file's name, or the names of its kernels.
std::string kind_by(const Names& columns, const std::string& words) {
  if (std::string other = other_format_in(words); !other.empty()) return other;
  // Kernels spell it bpreshuffle, bpreshuflle and bpreshuf.
  const std::string shuffled = mentions(words, {"preshuf"}) ? "_bpreshuffle" : "";
  const std::string batched = has(columns, "B") ? "_batched" : "";
  if (mentions(words, {"blockscale", "a8w8_bs_"})) return "a8w8_blockscale" + shuffled + batched;
  if (has(columns, "q_dtype_w") || mentions(words, {"a8w8"})) return "a8w8" + shuffled + batched;
  return has(columns, "outdtype") || mentions(words, {"bf16"}) ? "bf16" + batched : "";
}

// A table may hold a few kernels of another format, for other GPUs. They do not tell its kind.
std::string kernels_in(const Csv& csv) {
  std::set<std::string> names;
  for (const Record& record : csv.records) names.insert(value_or(record.cells, "kernelName"));
  std::string usual;
  std::string other;
  for (const std::string& name : names) {
    if (!name.empty()) (other_format_in(name).empty() ? usual : other) += lower_case(name) + ' ';
  }
  return kind_by({}, usual).empty() && !other.empty() ? other : usual;
}

// For a table that was renamed, or is the user's own.
std::string kind_by_contents(const Source& source, const Csv& csv) {
  const std::string stem = lower_case(source.stem());
  if (std::string other = other_format_in(stem); !other.empty()) return other;
  const std::string kernels = kernels_in(csv);
  const std::string& asked = source.settings.kernel;
  const bool named = !kind_by({}, stem).empty() && (mentions(stem, {"tuned"}) || kernels.empty());
  std::string kind = kind_by(csv.columns, named ? stem : kernels);
  if (kind.empty()) kind = kind_by(csv.columns, stem);
  if (!kind.empty()) return kind;
  if (!asked.empty()) {
    kind = kind_by(csv.columns, asked == "a16w16" ? "bf16" : asked);
    return kind.empty() || kind == "mxfp8" ? "gemm" : kind;
  }
  const std::string unknown = "neither the file's name nor its columns say which GEMM it is for";
  if (has(csv.columns, "B")) {
    source.refuse(csv.header_line, "{}: add --kernel a8w8 or --kernel a16w16", unknown);
  }
  // aiter would run a row that it had tuned for another GEMM, and name that row's kernel.
  if (!kernels.empty() && (has(csv.columns, "libtype") || has(csv.columns, "kernelId"))) {
    source.refuse(csv.header_line,
                  "{}, nor do its kernels' names: add --kernel, or give it aiter's name", unknown);
  }
  // Every other kind of aiter's has a column of its own.
  source.warn(csv.header_line, "{}, so it is taken for blockscale; --kernel names another",
              unknown);
  return "a8w8_blockscale";
}

}  // namespace

std::string other_format_in(const std::string& name) {
  for (const std::string& word : split(lower_case(name), "_-. ")) {
    const std::string pattern = pattern_of(word);
    if (pattern == "a#w#" ? word != "a8w8" && word != "a16w16"
                          : pattern == "group#" ||
                                mentions(word, {"mxfp", "mxscale", "fp4", "fp6", "int4", "e8m0"})) {
      return word;
    }
  }
  return "";
}

std::string kind_of_table(const Source& source, const Csv& csv, const Names& known) {
  if (has(csv.columns, "token")) return "fmoe";
  std::string kind = kind_in_aiters_name(lower_case(source.stem()));
  if (std::string other = other_format_in(kind); !other.empty()) return other;
  if (kind.empty() || kind.ends_with("batched") != has(csv.columns, "B")) {
    kind = kind_by_contents(source, csv);
  }
  if (!other_format_in(kind).empty()) return kind;
  // A newer aiter may tell its operations apart by a column, such as w_scale_block.
  for (const std::string& column : csv.columns) {
    const std::string name = lower_case(column);
    if (!has(known, column) &&
        (mentions(name, {"scale_", "_scale", "group_size", "quant_"}) || name.starts_with("q_"))) {
      return name;
    }
  }
  return kind;
}

std::string variant_of_experts(const Source& source, const Csv& csv) {
  for (const std::string& column : csv.columns) {
    if (mentions(column, {"shared_expert", "swiglu_limit"})) return column;
  }
  // As in tuned_grouped_fmoe, whose words before "fmoe" say what differs.
  const std::string stem = lower_case(source.stem());
  const size_t tuned = stem.find("tuned_");
  const size_t fmoe = tuned == std::string::npos ? tuned : stem.find("_fmoe", tuned + 6);
  return fmoe == std::string::npos ? "" : stem.substr(tuned + 6, fmoe - tuned - 6);
}

}  // namespace fp8check::tables
