// The Triton configs of aiter and of vLLM: the file's name gives N and K, and each key some M.
#include <array>

#include "sweep/tables/readers.h"
#include "sweep/tables/row_keys.h"
#include "units/arch_names.h"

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

// The only x in M_LEQ_x and M_GEQ_x that aiter's loader looks for, unless a file has M_BOUNDS.
constexpr std::array<int64_t, 13> kBounds{1,   4,   8,    16,   32,   64,  128,
                                          256, 512, 1024, 2048, 4096, 8192};
constexpr int64_t kMostM = 16384;

// A member of the file's outermost object. Two may have the same key.
struct JsonMember {
  std::string key;
  int64_t line;
  Json value;
};

// The parser tells no positions, so each key is looked for after the one before it.
void find_lines(const Source& source, std::vector<JsonMember>& entries) {
  size_t at = 0;
  int64_t line = 1;
  for (JsonMember& entry : entries) {
    const size_t found = source.text.find('"' + entry.key + '"', at);
    for (; found != std::string_view::npos && at <= found; ++at) {
      line += line_end_at(source.text, at) == 1 ? 1 : 0;
    }
    entry.line = line;
  }
}

std::vector<JsonMember> entries_of(const Source& source) {
  constexpr size_t kMostEntries = 4096;
  std::vector<JsonMember> entries;
  parse_json(source, [&](int depth, Json::parse_event_t event, const Json& parsed) {
    using enum Json::parse_event_t;
    if (entries.size() > kMostEntries) source.refuse(1, "it has more keys than any table");
    if (depth == 1 && event == key) {
      entries.push_back({parsed.get<std::string>(), 1, {}});
    } else if (depth == 1 && !entries.empty() && event != object_start && event != array_start) {
      entries.back().value = parsed;
    }
    return true;
  });
  find_lines(source, entries);
  return entries;
}

// The NAME=VALUE parts of the file's name.
Keys name_parts(const Source& source, std::string_view separators) {
  Keys values;
  for (const std::string& part : split(source.stem(), separators)) {
    const size_t equals = part.find('=');
    if (equals != std::string::npos) values[part.substr(0, equals)] = part.substr(equals + 1);
  }
  return values;
}

// A file that gives no length is for any, and `usual` stands for them.
int64_t named_length(const Source& source, const Keys& named, const std::string& name,
                     int64_t usual) {
  return source.number(1, name + " in the file's name",
                       value_or(named, name, std::to_string(usual)));
}

// By default DeepSeek-V3's kv_a, whose N is ragged.
Shape gemm_shape(const Source& source, const Keys& named) {
  return {1, named_length(source, named, "N", 576), named_length(source, named, "K", 7168)};
}

int64_t setting(const Source& source, const TuningRow& row, const std::string& name,
                int64_t usual) {
  return source.number(row.origin.line, name, value_or(row.tuning, name, std::to_string(usual)));
}

// `row` has all that the file's name says, and the table's kind as its name.
TuningRow row_of(const Source& source, TuningRow row, const JsonMember& entry,
                 const std::string& kernel_name) {
  if (!entry.value.is_object()) {
    source.refuse(entry.line, "'{:.40}' must be an object of settings", entry.key);
  }
  row.origin = {source.file, entry.line, kernel_name};
  row.tuning.try_emplace("table", row.name);
  for (const auto& item : entry.value.items()) {
    row.tuning.try_emplace(item.key(), text_of(item.value()));
  }
  row.tuning["kernelName"] = kernel_name;
  row.tuning["json"] = entry.value.dump();
  row.lookup = source.file + ' ' + entry.key;
  row.name += '-' + kernel_name;
  for (const char* tile : {"BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K"}) {
    if (row.unsupported.empty()) setting(source, row, tile, 1);
  }
  return row;
}

void set_between(const Source& source, TuningRow& row, std::vector<int64_t> sent) {
  std::erase(sent, row.m());
  if (source.settings.between) row.between = thinned(sent);
}

// The back end whose folder holds the table, unless it is the one that aiter runs by default: Gluon
// for some GEMMs on gfx1250, and otherwise Triton.
std::string other_backend(const TuningRow& row, const Names& path) {
  const bool gluon =
      row.arch == "gfx1250" && has({"GEMM-A8W8_BLOCKSCALE", "GEMM-A8W8_BLOCKSCALE_PRESHUFFLED",
                                    "GEMM-A16W16", "BATCHED_GEMM-A16W16"},
                                   row.name);
  const std::string usual = gluon ? "gluon" : "triton";
  // In the older layout, both back ends of this one read the same files.
  std::string backend = row.name == "GEMM-A16W16" ? usual : "triton";
  if (path.size() > 5 && path.end()[-5].starts_with("gfx") && path.end()[-3] == "gemm") {
    backend = path.end()[-4];
  } else if (path.end()[-2] == "gluon") {
    backend = "gluon";
  }
  return backend == usual ? "" : backend;
}

// From <arch>-<OP>[-B=b][-N=n-K=k].json, or <arch>/<backend>/gemm/<op>/ with no arch in the name.
TuningRow aiter_blank(const Source& source) {
  Names parts = split(source.stem(), "-");
  const Keys named = name_parts(source, "-");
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
    if (const std::string backend = other_backend(row, path); !backend.empty()) {
      row.tuning["table"] = backend + '/' + row.name;
      source.warn(1,
                  "it is for aiter's {} kernel, which no adapter runs on this arch: --shapes-only "
                  "tests its shapes",
                  backend);
    }
  } else if (!row.arch.empty() || !source.settings.kernel.empty()) {
    row.kernel = row.name;
    row.unsupported = "fp8check has no model of " + row.name;
  } else {
    source.refuse(
        1,
        "it is no model's config, and its name is like neither aiter's "
        "gfx950-GEMM-A8W8-N=512-K=1024.json nor vLLM's N=512,K=1024,device_name=....json");
  }
  row.shape = gemm_shape(source, named);
  if (row.name.starts_with("BATCHED")) {
    row.shape.insert(row.shape.begin(), named_length(source, named, "B", 2));
    row.keys["batched"] = "true";
    if (row.kernel == "a8w8") row.keys["a_dtype"] = row.keys["b_dtype"] = "int8";
  }
  return row;
}

void warn_of_chosen_lengths(const Source& source, const TuningRow& blank) {
  const Keys named = name_parts(source, "-,");
  const Names dimensions = !blank.is_matrix_product() ? Names{"", "hidden size", "N", "E", "top-k"}
                           : blank.is_batched()       ? Names{"B", "", "N", "K"}
                                                      : Names{"", "N", "K"};
  Names chosen;
  for (size_t axis = 0; axis < dimensions.size(); ++axis) {
    if (dimensions[axis].empty() || !value_or(named, dimensions[axis]).empty()) continue;
    chosen.push_back(fmt::format("{} = {}", dimensions[axis], blank.shape[axis]));
  }
  if (chosen.empty()) return;
  source.warn(1, "the file's name does not give the whole shape, so its rows have {}",
              fmt::join(chosen, " and "));
}

std::vector<int64_t> bounds_of(const Source& source, const std::vector<JsonMember>& entries) {
  std::vector<int64_t> bounds(kBounds.begin(), kBounds.end());
  for (const JsonMember& entry : entries) {
    if (entry.key != "M_BOUNDS") continue;
    if (!entry.value.is_array()) source.refuse(entry.line, "M_BOUNDS must be a list of M");
    bounds.clear();
    for (const Json& bound : entry.value) {
      const int64_t least = bounds.empty() ? 1 : bounds.back() + 1;
      bounds.push_back(source.number(entry.line, "a bound in M_BOUNDS", text_of(bound), least));
    }
  }
  return bounds;
}

// The M that aiter's loader sends to each key.
std::map<std::string, std::vector<int64_t>> routes(const std::vector<JsonMember>& entries,
                                                   const std::vector<int64_t>& bounds) {
  constexpr int64_t kMostScanned = 1 << 20;
  const int64_t most = std::clamp(bounds.empty() ? 0 : 2 * bounds.back(), kMostM, kMostScanned);
  std::map<int64_t, std::string> up_to;
  std::map<int64_t, std::string, std::greater<>> from;
  for (const JsonMember& entry : entries) {
    if (!entry.key.starts_with("M_LEQ_") && !entry.key.starts_with("M_GEQ_")) continue;
    const int64_t bound = std::strtol(&entry.key[6], nullptr, 10);
    if (!std::ranges::binary_search(bounds, bound) || entry.key.substr(6) != std::to_string(bound))
      continue;
    (entry.key[2] == 'L' ? up_to[bound] : from[bound]) = entry.key;
  }
  const std::string any = "any";
  std::map<std::string, std::vector<int64_t>> sent;
  for (int64_t m = 1; m <= most; ++m) {
    const auto above = up_to.lower_bound(m);
    const auto below = from.lower_bound(m);
    sent[above != up_to.end()  ? above->second
         : below != from.end() ? below->second
                               : any]
        .push_back(m);
  }
  return sent;
}

// Whether a member is a list or a note beside the configs, and not one of them.
bool is_beside_configs(const TuningRow& blank, const JsonMember& entry) {
  const bool is_looked_up =
      entry.key == "any" || entry.key.starts_with("M_LEQ_") || entry.key.starts_with("M_GEQ_");
  return !entry.value.is_object() && (!is_looked_up || !blank.unsupported.empty());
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

// Of a product's name, such as NVIDIA_H100_80GB_HBM3. Empty if that does not tell.
std::string arch_of(const std::string& device) {
  const Names archs = archs_named(device);
  return archs.size() == 1 ? archs.front() : "";
}

TuningRow vllm_blank(const Source& source) {
  const std::string stem = source.stem();
  const Keys named = name_parts(source, ",");
  const size_t bracket = stem.find("block_shape=[");
  std::string block;
  if (bracket != std::string::npos) {
    block = split(stem.substr(bracket), "[]").at(1);
    std::erase(block, ' ');
    std::ranges::replace(block, ',', 'x');
  }
  TuningRow row;
  row.arch = arch_of(value_or(named, "device_name"));
  if (value_or(named, "E").empty()) {
    row.name = "vllm";
    row.kernel = "blockscale";
    row.shape = gemm_shape(source, named);
    row.keys["block"] = block;
  } else {
    const int64_t experts = named_length(source, named, "E", 1);
    row.name = "vllm_moe";
    row.kernel = "moe";
    row.shaped_as = &find_operation(row.kernel);
    row.shape = {1, 1024, named_length(source, named, "N", 512), experts,
                 std::min<int64_t>(experts, 8)};
  }
  const Names blocks = row.kernel == "moe" ? Names{"128x128"} : Names{"128x128", "64x64", "32x32"};
  if (value_or(named, "dtype") != "fp8_w8a8" || !has(blocks, block)) {
    row.unsupported = fmt::format("fp8check has no model of {} with dtype '{}' and blocks '{}'",
                                  row.kernel, value_or(named, "dtype"), block);
  }
  for (const auto& [name, value] : named) {
    if (!row.unsupported.empty() ||
        has({"E", "N", "K", "device_name", "dtype", "block_shape"}, name))
      continue;
    row.unsupported =
        fmt::format("fp8check has no model of {} with {}={}", row.kernel, name, value);
  }
  return row;
}

Rows read_aiter_configs(const Source& source, const std::vector<JsonMember>& entries) {
  const TuningRow blank = aiter_blank(source);
  auto sent = routes(entries, bounds_of(source, entries));
  Rows rows;
  warn_of_chosen_lengths(source, blank);
  for (const JsonMember& entry : entries) {
    if (is_beside_configs(blank, entry)) continue;
    TuningRow row = row_of(source, blank, entry, entry.key);
    const std::vector<int64_t>& own = sent[entry.key];
    if (own.empty()) {
      row.m() = meant_m(source, entry);
      if (blank.unsupported.empty()) {  // other GEMMs may have other bounds
        source.warn(entry.line, "aiter's loader ignores the key '{:.40}': it sends no M there",
                    entry.key);
      }
    } else {
      const int64_t well_inside = std::clamp<int64_t>(2 * (own.front() - 1), 128, kMostM);
      row.m() = entry.key.starts_with("M_GEQ_") ? own.front()
                : entry.key.starts_with("M_LEQ_")
                    ? own.back()
                    : std::clamp(well_inside, own.front(), own.back());
    }
    set_between(source, row, own);
    if (blank.unsupported.empty()) {
      check_split(source, row, setting(source, row, "NUM_KSPLIT", 1),
                  setting(source, row, "BLOCK_SIZE_K", 128));
      row.atomic_splits = atomic_splits_of(row.tuning);
    }
    rows.push_back(row);
  }
  if (blank.unsupported.empty() && std::ranges::count(entries, "any", &JsonMember::key) == 0 &&
      !sent["any"].empty()) {
    source.warn(1, "aiter's loader finds no key for M = {}, and raises", sent["any"].front());
  }
  return rows;
}

Rows read_vllm_configs(const Source& source, const std::vector<JsonMember>& entries) {
  const TuningRow blank = vllm_blank(source);
  Rows rows;
  warn_of_chosen_lengths(source, blank);
  const bool down = blank.kernel == "moe" && source.stem().ends_with("_down");
  if (down) {
    source.warn(
        1,
        "SGLang applies a _down config to the experts' second GEMM alone, but each row runs the "
        "whole layer, and no adapter loads it: --shapes-only tests its shapes");
  }
  std::vector<int64_t> tuned;
  for (const JsonMember& entry : entries) {
    // The files of other kernels may hold anything beside their configs.
    const bool is_config =
        entry.value.is_object() && entry.key.find_first_not_of("0123456789") == std::string::npos;
    if (entry.key == "triton_version" || (!blank.unsupported.empty() && !is_config)) continue;
    tuned.push_back(source.number(entry.line, "a key", entry.key));
    TuningRow row = row_of(source, blank, entry, fmt::format("M={}", tuned.back()));
    row.m() = tuned.back();
    if (down) row.tuning["table"] = "sglang_moe_down";
    rows.push_back(row);
  }
  if (rows.empty() && !blank.unsupported.empty())
    source.warn(1, "it is for no kernel that fp8check knows");
  if (!source.settings.between || tuned.empty()) return rows;
  // The nearest key wins, and of two the first.
  std::vector<std::vector<int64_t>> sent(tuned.size());
  for (int64_t m = 1; m <= std::min(2 * std::ranges::max(tuned), kMostM); ++m) {
    const auto distance = [&](int64_t key) { return std::abs(key - m); };
    sent[std::ranges::min_element(tuned, {}, distance) - tuned.begin()].push_back(m);
  }
  for (size_t i = 0; i < sent.size(); ++i) set_between(source, rows[i], sent[i]);
  return rows;
}

}  // namespace

Rows read_triton_configs(const Source& source) {
  const bool vllm = source.stem().find("device_name=") != std::string::npos;
  return (vllm ? read_vllm_configs : read_aiter_configs)(source, entries_of(source));
}

}  // namespace fp8check::tables
