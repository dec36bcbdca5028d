// aiter's tuned and untuned CSVs.
#include <array>
#include <bit>

#include "core/contract.h"
#include "gemm/gemm.h"
#include "sweep/tables/aiter_kinds.h"
#include "sweep/tables/row_keys.h"

namespace fp8check::tables {
namespace {

// How aiter finds a row for an M that has none of its own.
enum class Padding : uint8_t {
  fine_then_coarse,  // its Python lookup: a multiple of 16 to 128, or else a power of two
  compiled,          // the lookup that is compiled into its row-wise CK modules
  both,              // Python's gives the split, and the compiled one the kernel
  experts
};

struct Family {
  std::string_view name;
  std::string_view kernel;  // empty if no operation fits
  std::string_view adapter;
  Padding padding;
};

using enum Padding;
constexpr std::array kFamilies{
    Family{"a8w8_blockscale", "blockscale", "aiter", fine_then_coarse},
    Family{"a8w8_blockscale_bpreshuffle", "blockscale", "aiter-bpreshuffle", fine_then_coarse},
    Family{"a8w8", "a8w8", "aiter", both},
    Family{"a8w8_bpreshuffle", "a8w8", "aiter-bpreshuffle", fine_then_coarse},
    Family{"a8w8_batched", "a8w8", "aiter-batched", compiled},
    Family{"bf16", "a16w16", "aiter-triton", fine_then_coarse},
    Family{"bf16_batched", "a16w16", "aiter-triton", compiled},
    Family{"fmoe", "moe", "aiter", experts}};

const Names& gemm_lengths() {
  static const Names names{"B", "M", "N", "K"};
  return names;
}

const Names& moe_lengths() {
  static const Names names{"token", "model_dim", "inter_dim", "expert", "topk"};
  return names;
}

// With the lengths, these are what aiter finds a row by.
const Names& lookup_columns() {
  static const Names names{"gfx",      "cu_num",   "q_dtype_w",       "q_dtype_a", "dtype",
                           "outdtype", "bias",     "scaleAB",         "act_type",  "bpreshuffle",
                           "q_type",   "use_g1u1", "doweight_stage1", "_tag"};
  return names;
}

const Names& dtypes() {
  static const Names names{"int8",
                           "float8_e4m3fn",
                           "float8_e4m3fnuz",
                           "bfloat16",
                           "float16",
                           "float32",
                           "float4_e2m1fn_x2",
                           "int4",
                           "uint8",
                           "int32",
                           "uint32"};
  return names;
}

Names known_columns() {
  Names all{"libtype", "kernelId",    "splitK",      "kernelName", "us",     "tflops",
            "bw",      "errRatio",    "solidx",      "block_m",    "ksplit", "us1",
            "us2",     "kernelName1", "kernelName2", "err1",       "err2",   "run_1stage"};
  for (const Names* more : {&gemm_lengths(), &moe_lengths(), &lookup_columns()}) {
    all.insert(all.end(), more->begin(), more->end());
  }
  return all;
}

bool is_header(const Names& columns) {
  const auto present = [&](const std::string& name) { return has(columns, name); };
  return std::all_of(gemm_lengths().begin() + 1, gemm_lengths().end(), present) ||
         std::ranges::all_of(moe_lengths(), present);
}

// `kind` must outlive the result.
Family family_of(const std::string& kind) {
  const auto* known = std::ranges::find(kFamilies, kind, &Family::name);
  return known != kFamilies.end() ? *known : Family{kind, "", "", fine_then_coarse};
}

// The last length of the tile in a CK kernel's name, which follows any "1x128x128".
int64_t k_tile_of(const std::string& kernel_name) {
  for (const std::string& word : split(kernel_name, "_")) {
    const Names lengths = split(word, "x");
    if (lengths.size() < 3 || lengths[0] == "1" || lengths.back().size() > 4) continue;
    if (const int64_t tile = std::strtol(lengths.back().c_str(), nullptr, 10); tile > 0)
      return tile;
  }
  return 128;
}

class RowReader {
 public:
  RowReader(const Source& source, const Family& family, const Record& record)
      : source_(source), family_(family), line_(record.line) {
    row_.tuning = record.cells;
    row_.tuning["table"] = family.name;
    row_.origin = {source.file, line_, ""};
    row_.name = row_.lookup = family.name;
    // A table of mxfp8 kernels is not one for the operation of that name.
    row_.kernel = !family.kernel.empty()   ? family.kernel
                  : family.name == "mxfp8" ? "gemm"
                                           : family.name;
    row_.aiter_adapter = family.adapter;
    if (family.kernel.empty())
      unsupported(fmt::format("{} GEMMs: --kernel runs their shapes", family.name));
  }

  TuningRow read() {
    const bool moe = family_.kernel == "moe";
    for (const std::string& name : moe ? moe_lengths() : gemm_lengths()) {
      if (!row_.tuning.contains(name)) continue;
      const bool is_for_any = moe && has({"-1", "-1.0"}, cell(name));
      if (is_for_any) unsupported("a row for any " + name);
      row_.shape.push_back(is_for_any ? 1 : number(name));
    }
    read_gpu();
    if (moe) {
      read_moe();
    } else if (family_.kernel.empty()) {
      row_.origin.kernel_name = kernel_name("kernelName");
      if (row_.is_batched()) row_.keys["batched"] = "true";
    } else {
      read_gemm();
      read_split();
    }
    for (const std::string& name : lookup_columns()) row_.lookup += ',' + lower_case(cell(name));
    row_.tuning["kernelName"] = row_.origin.kernel_name;
    return row_;
  }

  [[nodiscard]] bool split_is_ignored() const { return split_is_ignored_; }

 private:
  [[nodiscard]] std::string cell(const std::string& name) const {
    return value_or(row_.tuning, name);
  }
  int64_t number(const std::string& name, int64_t least = 1) {
    const int64_t value = source_.number(line_, name, cell(name), least);
    row_.tuning[name] = std::to_string(value);
    return value;
  }
  // Without any "torch." or "QuantType." before it. The first choice stands for a missing column.
  [[nodiscard]] std::string word(const std::string& name, const Names& choices) const {
    if (!row_.tuning.contains(name)) return choices.front();
    const std::string text = lower_case(cell(name));
    std::string last =
        text.ends_with(".0") ? text.substr(0, text.size() - 2) : text.substr(text.find('.') + 1);
    if (has(choices, last)) return last;
    source_.refuse(line_, "{} is '{:.40}', but must be one of {}", name, cell(name),
                   fmt::join(choices, ", "));
  }
  [[nodiscard]] bool flag(const std::string& name) const {
    return has({"true", "1"}, word(name, {"false", "true", "0", "1"}));
  }
  // As fp8check spells it, but "e4m3" for both of those.
  [[nodiscard]] std::string dtype(const std::string& name, const std::string& usual) const {
    if (!row_.tuning.contains(name)) return usual;
    // One of torch's that has no operation here is no mistake in the table.
    const std::string given = lower_case(cell(name));
    for (const char* start : {"torch.float", "torch.int", "torch.uint"}) {
      if (given.starts_with(start) && !has(dtypes(), given.substr(6))) return given.substr(6);
    }
    const std::string type = word(name, dtypes());
    const Keys spellings{{"bfloat16", "bf16"}, {"float16", "f16"}, {"float32", "f32"}};
    return type.starts_with("float8") ? "e4m3" : value_or(spellings, type, type);
  }
  [[nodiscard]] std::string kernel_name(const std::string& column) const {
    return has({"none", "nan", "null"}, lower_case(cell(column))) ? "" : cell(column);
  }
  void unsupported(const std::string& what) {
    if (row_.unsupported.empty()) row_.unsupported = "fp8check has no model of " + what;
  }

  void read_gpu() {
    if (row_.tuning.contains("gfx")) {
      row_.arch = row_.tuning["gfx"] = lower_case(cell("gfx"));
      if (!row_.arch.starts_with("gfx") || row_.arch.size() < 6 ||
          row_.arch.find_first_not_of("0123456789abcdef", 3) != std::string::npos) {
        source_.refuse(line_, "gfx is '{:.40}', but must be like gfx950", row_.arch);
      }
      row_.name += '-' + row_.arch;
    }
    if (cell("cu_num").empty()) {  // the row is for any count
      row_.tuning.erase("cu_num");
      return;
    }
    const int64_t units = number("cu_num");
    row_.name += fmt::format("-cu{}", units);
    const std::map<int64_t, std::string> archs{
        {64, "gfx1201"}, {80, "gfx942"}, {228, "gfx942"}, {256, "gfx950"}, {304, "gfx942"}};
    if (!row_.arch.empty() || !archs.contains(units)) return;
    row_.arch = archs.at(units);
    row_.arch_from_count = true;
  }

  void read_gemm() {
    row_.origin.kernel_name = kernel_name("kernelName");
    const bool batched = row_.is_batched();
    if (batched) row_.keys["batched"] = "true";
    // aiter runs such a row only for other tensors than its table's, such as e8m0 scales.
    if (row_.kernel != "a16w16" && !other_format_in(row_.origin.kernel_name).empty()) {
      unsupported(other_format_in(row_.origin.kernel_name) + " kernels in a table of " +
                  std::string(family_.name));
    }
    if (row_.kernel == "a8w8") {
      const std::string type = dtype("q_dtype_w", batched ? "int8" : "e4m3");
      if (type == "int8") row_.keys["a_dtype"] = row_.keys["b_dtype"] = type;
      if (type != "int8" && type != "e4m3") unsupported("a8w8 in " + type);
      row_.name += '-' + type;
    }
    if (row_.kernel != "a16w16") return;
    const std::string type = row_.keys["a_dtype"] = dtype("dtype", "bf16");
    const std::string out = row_.keys["out_dtype"] = dtype("outdtype", type);
    if (flag("bias")) row_.keys["bias"] = "true";
    if (flag("scaleAB") || !has({"bf16", "f16"}, type) || !has({"bf16", "f16", "f32"}, out)) {
      unsupported(
          fmt::format("a16w16 from {} to {}{}", type, out, flag("scaleAB") ? ", scaled" : ""));
    }
  }

  void read_split() {
    // The bf16 tuner leaves it empty where it does not apply.
    if (!row_.tuning.contains("splitK") || (row_.kernel == "a16w16" && cell("splitK").empty()))
      return;
    const int64_t split = number("splitK", 0);
    const std::string library = lower_case(value_or(row_.tuning, "libtype", "ck"));
    const bool is_ck = library == "ck" || library == "cktile";
    if (is_ck && split > 30)
      source_.refuse(line_, "splitK is over 30, but CK makes 2^splitK split-K slices");
    row_.atomic_splits = atomic_splits_of(row_.tuning);
    split_is_ignored_ = is_ck && split > 0 && row_.atomic_splits == 1;
    if (!is_ck && row_.kernel != "a16w16" && !has({"asm", "triton", "opus", "flydsl"}, library)) {
      source_.warn(line_, "libtype is '{:.40}', which aiter's loader does not know", library);
    }
    const int64_t asm_tile = row_.kernel == "a16w16" ? 64 : 128;
    check_split(source_, row_, row_.atomic_splits,
                library == "asm" ? asm_tile : k_tile_of(row_.origin.kernel_name));
  }

  void read_moe() {
    row_.shaped_as = &find_operation(row_.kernel);
    const std::string second = kernel_name("kernelName2");
    row_.origin.kernel_name = kernel_name("kernelName1") + (second.empty() ? "" : " + " + second);
    if (row_.unsupported.empty() && row_.length("topk") > row_.length("E"))
      source_.refuse(line_, "topk is more than the experts");
    const std::string type = row_.keys["x_dtype"] = dtype("dtype", "bf16");
    if (flag("doweight_stage1")) row_.keys["weight_at"] = "input";
    const auto differs = [&](const std::string& name, const std::string& modelled) {
      return !lower_case(value_or(row_.tuning, name, modelled)).ends_with(modelled);
    };
    if (dtype("q_dtype_a", "e4m3") != "e4m3" || dtype("q_dtype_w", "e4m3") != "e4m3" ||
        !has({"bf16", "f16"}, type) || differs("act_type", "silu") || differs("q_type", "x128") ||
        (row_.tuning.contains("use_g1u1") && !flag("use_g1u1"))) {
      unsupported("experts other than gated SiLU, in FP8 with 128x128 scales");
    }
  }

  const Source& source_;
  const Family& family_;
  int64_t line_;
  TuningRow row_;
  bool split_is_ignored_ = false;
};

int64_t power_above(int64_t m) { return static_cast<int64_t>(std::bit_ceil<uint64_t>(m)); }

// Zero stands for the default kernel.
int64_t row_for(int64_t m, int64_t n, const std::set<int64_t>& tuned, Padding padding) {
  const auto first_of = [&](std::initializer_list<int64_t> tries) {
    const auto* found = std::ranges::find_if(tries, [&](int64_t x) { return tuned.contains(x); });
    return found == tries.end() ? 0 : *found;
  };
  switch (padding) {
    case Padding::fine_then_coarse: {
      const int64_t step = m <= 256 ? 16 : m <= 1024 ? 32 : m <= 4096 ? 64 : 128;
      return first_of({m, round_up(m, step), m > 8192 && n > 4096 ? 8192 : power_above(m)});
    }
    case Padding::compiled:
      return first_of({m, m > 1 && m <= 16 ? 16
                          : m <= 16384     ? power_above(m)
                                           : std::max<int64_t>(m, 20480)});
    case Padding::both: {
      const int64_t row = row_for(m, n, tuned, Padding::compiled);
      return row == row_for(m, n, tuned, Padding::fine_then_coarse) ? row : 0;
    }
    case Padding::experts:
      return first_of({m < 32768 ? power_above(m) : m < 131072 ? 32768 : 131072});
  }
  return 0;
}

// The other M that go to the row at `m`, where `tuned` are those of all rows with its N and K.
std::vector<int64_t> padded_to(int64_t m, int64_t n, const std::set<int64_t>& tuned,
                               Padding padding) {
  constexpr int64_t kMostScanned = 1 << 18;
  // Only these rows take greater M as well, and without end: twice their own stands for that.
  const bool open = m == 8192 || m == 32768 || m == 131072;
  std::vector<int64_t> sent;
  for (int64_t other = m <= 16 ? 1 : m / 2; other <= std::min(open ? 2 * m : m, kMostScanned);
       ++other) {
    if (!tuned.contains(other) && row_for(other, n, tuned, padding) == m) sent.push_back(other);
  }
  return sent;
}

// All that a row is found by, but its M.
std::string group_of(TuningRow row) {
  row.m() = 0;
  return fmt::format("{} {}", row.lookup, shape_text(row.shape));
}

void add_between(Rows& rows, Padding padding) {
  std::map<std::string, std::set<int64_t>> tuned;
  for (TuningRow& row : rows) tuned[group_of(row)].insert(row.m());
  for (TuningRow& row : rows) {
    row.between = thinned(padded_to(row.m(), row.length("N"), tuned[group_of(row)], padding));
  }
}

}  // namespace

Rows read_aiter_csv(const Source& source) {
  const std::optional<Csv> csv = read_csv(source, known_columns(), is_header);
  if (!csv) {
    source.refuse(1, "no line is a header with the columns M, N and K, or with {}",
                  fmt::join(moe_lengths(), ", "));
  }
  const std::string kind = kind_of_table(source, *csv, known_columns());
  const Family family = family_of(kind);
  const bool moe = family.kernel == "moe";
  if (moe && has(csv->columns, "M")) {
    source.refuse(csv->header_line, "it has columns of both a GEMM and a mixture of experts");
  }
  const auto assume = [&](const char* column, const char* what) {
    if (has(csv->columns, column)) return;
    source.warn(csv->header_line, "it has no column {}, so its rows are taken to have {}", column,
                what);
  };
  if (moe || (family.kernel == "a8w8" && !has(csv->columns, "B"))) {
    assume("q_dtype_w", "FP8 weights");
  }
  if (moe) {
    assume("q_type", "128x128 scales");
    assume("act_type", "SiLU");
  }
  const std::string variant = moe ? variant_of_experts(source, *csv) : "";
  Rows rows;
  std::vector<int64_t> ignored_splits;
  for (const Record& record : csv->records) {
    RowReader reader(source, family, record);
    rows.push_back(reader.read());
    if (!variant.empty() && rows.back().unsupported.empty()) {
      rows.back().unsupported =
          fmt::format("fp8check has no model of aiter's experts with {}", variant);
    }
    if (reader.split_is_ignored()) ignored_splits.push_back(record.line);
  }
  if (!ignored_splits.empty()) {
    source.warn(ignored_splits[0],
                "aiter ignores the splitK of this table's CK rows, and {} of them set it",
                ignored_splits.size());
  }
  if (source.settings.between) add_between(rows, family.padding);
  for (TuningRow& row : rows) row.lookup += fmt::format(" {}", shape_text(row.shape));
  return rows;
}

}  // namespace fp8check::tables
