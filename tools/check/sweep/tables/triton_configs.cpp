// The Triton configs of aiter and of vLLM: the file's name gives N and K, and each key some M.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "core/operation.h"
#include "sweep/tables/json_table.h"
#include "units/arch.h"

namespace fp8check::tables {
namespace {

struct TritonGemm {
  std::string_view name, kernel, adapter;
};

constexpr std::array kGemms{
    TritonGemm{"GEMM-A8W8", "a8w8", "aiter-triton"},
    TritonGemm{"GEMM-A8W8_PER_TOKEN_SCALE", "a8w8", "aiter-triton-per-token"},
    TritonGemm{"GEMM-A8W8_BLOCKSCALE", "blockscale", "aiter-triton"},
    TritonGemm{"GEMM-A8W8_BLOCKSCALE_PRESHUFFLED", "blockscale", "aiter-triton-preshuffled"},
    TritonGemm{"GEMM-A16W16", "a16w16", "aiter-triton"},
    TritonGemm{"GEMM-A16W16-ATOMIC", "a16w16", "aiter-triton-atomic"},
    TritonGemm{"BATCHED_GEMM-A8W8", "a8w8", "aiter-triton-batched"},
    TritonGemm{"BATCHED_GEMM-A16W16", "a16w16", "aiter-triton"}};

// The only x in M_LEQ_x and M_GEQ_x that aiter's loader looks for.
constexpr std::array<int64_t, 13> kBounds{1,   4,   8,    16,   32,   64,  128,
                                          256, 512, 1024, 2048, 4096, 8192};
constexpr int64_t kMostM = 16384;

// The NAME=VALUE parts of a file's name.
class NameParts {
 public:
  NameParts(const Source& source, const Names& parts) : source_(source) {
    for (const std::string& part : parts) {
      const size_t equals = part.find('=');
      if (equals != std::string::npos) values_[part.substr(0, equals)] = part.substr(equals + 1);
    }
  }
  [[nodiscard]] std::string text(const std::string& name) const {
    return values_.contains(name) ? values_.at(name) : "";
  }
  // A file that gives no length is for any, and `usual` stands for them.
  [[nodiscard]] int64_t length(const std::string& name, int64_t usual) const {
    return values_.contains(name) ? source_.number(1, name + " in the file's name", text(name))
                                  : usual;
  }
  // DeepSeek-V3's kv_a, whose N is ragged.
  [[nodiscard]] Shape gemm_shape() const { return {1, length("N", 576), length("K", 7168)}; }

 private:
  const Source& source_;
  Keys values_;
};

int64_t setting(const Source& source, const TuningRow& row, const std::string& name,
                int64_t usual) {
  return row.tuning.contains(name) ? source.number(row.origin.line, name, row.tuning.at(name))
                                   : usual;
}

// `blank` has all that the file's name says, and the table's kind as its name.
TuningRow row_of(const Source& source, TuningRow blank, const JsonMember& entry,
                 const std::string& kernel_name) {
  if (!entry.value.is_object()) {
    source.refuse(entry.line, fmt::format("'{:.40}' must be an object of settings", entry.key));
  }
  TuningRow row = std::move(blank);
  row.origin = {source.file, entry.line, kernel_name};
  for (const auto& item : entry.value.items()) row.tuning[item.key()] = text_of(item.value());
  row.tuning["table"] = row.name;
  row.tuning["kernelName"] = kernel_name;
  row.tuning["json"] = entry.value.dump();
  row.lookup = source.file + ' ' + entry.key;
  row.name += '-' + kernel_name;
  for (const char* tile : {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"}) {
    setting(source, row, tile, 1);
  }
  return row;
}

void set_between(const Source& source, TuningRow& row, std::vector<int64_t> sent) {
  std::erase(sent, row.m());
  if (source.settings.between) row.between = thinned(sent);
}

// From <arch>-<OP>[-B=b][-N=n-K=k].json, or <arch>/<backend>/gemm/<op>/ with no arch in the name.
TuningRow aiter_blank(const Source& source) {
  Names parts = split(source.stem(), "-");
  const NameParts named(source, parts);
  std::erase_if(parts, [](const std::string& part) { return part.find('=') != std::string::npos; });
  const Names path = split(std::filesystem::absolute(source.file).lexically_normal().string(), "/");
  TuningRow row;
  if (!parts.empty() && lower_case(parts[0]).starts_with("gfx")) {
    row.arch = lower_case(parts[0]);
    parts.erase(parts.begin());
  } else if (path.size() > 5 && path.end()[-5].starts_with("gfx")) {
    row.arch = path.end()[-5];
  }
  row.name = parts == Names{"DEFAULT"} ? path.end()[-2] : fmt::to_string(fmt::join(parts, "-"));
  const auto folder_of = [](std::string_view name) {
    return fmt::to_string(fmt::join(split(lower_case(name), "-"), "_"));
  };
  const auto* gemm = std::ranges::find(kGemms, folder_of(row.name),
                                       [&](const TritonGemm& one) { return folder_of(one.name); });
  if (gemm != kGemms.end()) {
    row.name = gemm->name;
    row.kernel = gemm->kernel;
    row.aiter_adapter = gemm->adapter;
  } else if (!row.arch.empty() || !source.settings.kernel.empty()) {
    row.kernel = row.name;
    row.unsupported = "fp8check has no model of " + row.name;
  } else {
    source.refuse(
        1,
        "it is no model's config, and its name is like neither aiter's "
        "gfx950-GEMM-A8W8-N=512-K=1024.json nor vLLM's N=512,K=1024,device_name=....json");
  }
  row.shape = named.gemm_shape();
  if (row.name.starts_with("BATCHED")) {
    row.shape.insert(row.shape.begin(), named.length("B", 2));
    row.dimensions.insert(row.dimensions.begin(), "B");
    row.keys["batched"] = "true";
    if (row.kernel == "a8w8") row.keys["a_dtype"] = row.keys["b_dtype"] = "int8";
  }
  return row;
}

void warn_of_chosen_lengths(const Source& source, const TuningRow& blank, TuningTable& table) {
  const NameParts named(source, split(source.stem(), "-,"));
  const Names dimensions = blank.kernel == "moe" ? Names{"", "hidden size", "N", "E", "top-k"}
                           : blank.has("B")      ? Names{"B", "", "N", "K"}
                                                 : Names{"", "N", "K"};
  Names chosen;
  for (size_t axis = 0; axis < dimensions.size(); ++axis) {
    if (dimensions[axis].empty() || !named.text(dimensions[axis]).empty()) continue;
    chosen.push_back(fmt::format("{} = {}", dimensions[axis], blank.shape[axis]));
  }
  if (chosen.empty()) return;
  table.warnings.push_back(source.say(
      1, fmt::format("the file's name does not give the whole shape, so its rows have {}",
                     fmt::join(chosen, " and "))));
}

// The M that aiter's loader sends to each key.
std::map<std::string, std::vector<int64_t>> routes(const std::vector<JsonMember>& entries) {
  std::set<std::string> keys;
  for (const JsonMember& entry : entries) keys.insert(entry.key);
  std::vector<std::string> chosen(kMostM + 1, "any");
  for (const int64_t bound : kBounds) {
    const std::string key = fmt::format("M_GEQ_{}", bound);
    if (keys.contains(key)) std::fill(chosen.begin() + bound, chosen.end(), key);
  }
  for (auto bound = kBounds.rbegin(); bound != kBounds.rend(); ++bound) {
    const std::string key = fmt::format("M_LEQ_{}", *bound);
    if (keys.contains(key)) std::fill_n(chosen.begin(), *bound + 1, key);
  }
  std::map<std::string, std::vector<int64_t>> sent;
  for (int64_t m = 1; m <= kMostM; ++m) sent[chosen[m]].push_back(m);
  return sent;
}

// The M that a key was meant for, though the loader sends it none.
int64_t meant_m(const Source& source, const JsonMember& entry) {
  if (entry.key.starts_with("M_LEQ_") || entry.key.starts_with("M_GEQ_")) {
    return source.number(entry.line, "the key's bound", entry.key.substr(6));
  }
  const std::map<std::string, int64_t> older{{"small", 16},      {"medium_M32", 32},
                                             {"medium_M64", 64}, {"medium_M128", 128},
                                             {"large", 256},     {"xlarge", 512}};
  return older.contains(entry.key) ? older.at(entry.key) : 128;
}

// Of a product's name, such as NVIDIA_H100_80GB_HBM3. Empty if it is unknown.
std::string arch_of(const std::string& device) {
  const Names words = split(lower_case(device), "_- ");
  for (const Arch& arch : all_archs()) {
    if (std::ranges::find_first_of(words, arch.products) != words.end()) return arch.name;
  }
  return "";
}

TuningRow vllm_blank(const Source& source) {
  const std::string stem = source.stem();
  const NameParts named(source, split(stem, ","));
  const size_t bracket = stem.find("block_shape=[");
  std::string block;
  if (bracket != std::string::npos) {
    block = split(stem.substr(bracket), "[]").at(1);
    std::erase(block, ' ');
    std::ranges::replace(block, ',', 'x');
  }
  TuningRow row;
  row.arch = arch_of(named.text("device_name"));
  if (named.text("E").empty()) {
    row.name = "vllm";
    row.kernel = "blockscale";
    row.shape = named.gemm_shape();
    row.keys["block"] = block;
  } else {
    const int64_t experts = named.length("E", 1);
    row.name = "vllm_moe";
    row.kernel = "moe";
    row.dimensions = find_operation(row.kernel).dimensions();
    row.shape = {1, 1024, named.length("N", 512), experts, std::min<int64_t>(experts, 8)};
  }
  const Names blocks = row.kernel == "moe" ? Names{"128x128"} : Names{"128x128", "64x64", "32x32"};
  if (named.text("dtype") != "fp8_w8a8" || std::ranges::count(blocks, block) == 0) {
    row.unsupported = fmt::format("fp8check has no model of {} with dtype '{}' and blocks '{}'",
                                  row.kernel, named.text("dtype"), block);
  }
  return row;
}

}  // namespace

TuningTable read_triton_configs(const Source& source, const std::vector<JsonMember>& entries) {
  const TuningRow blank = aiter_blank(source);
  auto sent = routes(entries);
  TuningTable table;
  warn_of_chosen_lengths(source, blank, table);
  for (const JsonMember& entry : entries) {
    TuningRow row = row_of(source, blank, entry, entry.key);
    const std::vector<int64_t>& own = sent[entry.key];
    if (own.empty()) {
      row.m() = meant_m(source, entry);
      if (blank.unsupported.empty()) {  // other GEMMs may have other bounds
        table.warnings.push_back(source.say(
            entry.line, fmt::format("aiter's loader ignores the key '{:.40}': it sends no M there",
                                    entry.key)));
      }
    } else {
      const int64_t well_inside = std::clamp<int64_t>(2 * (own.front() - 1), 128, kMostM);
      row.m() = entry.key.starts_with("M_GEQ_")   ? own.front()
                : entry.key.starts_with("M_LEQ_") ? own.back()
                                                  : std::min(own.back(), well_inside);
    }
    set_between(source, row, own);
    const int64_t splits = setting(source, row, "NUM_KSPLIT", 1);
    if (blank.name.ends_with("ATOMIC")) row.atomic_splits = splits;
    check_split(source, row, splits, setting(source, row, "BLOCK_SIZE_K", 128), table);
    table.rows.push_back(row);
  }
  if (blank.unsupported.empty() && std::ranges::count(entries, "any", &JsonMember::key) == 0 &&
      !sent["any"].empty()) {
    table.warnings.push_back(source.say(
        1, fmt::format("aiter's loader finds no key for M = {}, and raises", sent["any"].front())));
  }
  return table;
}

TuningTable read_vllm_configs(const Source& source, const std::vector<JsonMember>& entries) {
  const TuningRow blank = vllm_blank(source);
  TuningTable table;
  warn_of_chosen_lengths(source, blank, table);
  const bool down = blank.kernel == "moe" && source.stem().ends_with("_down");
  if (down) {
    table.warnings.push_back(source.say(
        1,
        "SGLang applies a _down config to the experts' second GEMM alone, but each row runs the "
        "whole layer, and no adapter loads it: --shapes-only tests its shapes"));
  }
  std::vector<int64_t> tuned;
  for (const JsonMember& entry : entries) {
    if (entry.key == "triton_version") continue;
    tuned.push_back(source.number(entry.line, "a key", entry.key));
    TuningRow row = row_of(source, blank, entry, fmt::format("M={}", tuned.back()));
    row.m() = tuned.back();
    if (down) row.tuning["table"] = "sglang_moe_down";
    table.rows.push_back(row);
  }
  if (!source.settings.between || tuned.empty()) return table;
  // The nearest key wins, and of two the first.
  std::vector<std::vector<int64_t>> sent(tuned.size());
  for (int64_t m = 1; m <= std::min(2 * std::ranges::max(tuned), kMostM); ++m) {
    const auto distance = [&](int64_t key) { return std::abs(key - m); };
    sent[std::ranges::min_element(tuned, {}, distance) - tuned.begin()].push_back(m);
  }
  for (size_t i = 0; i < sent.size(); ++i) set_between(source, table.rows[i], sent[i]);
  return table;
}

}  // namespace fp8check::tables
