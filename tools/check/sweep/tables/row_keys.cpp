// These rules come from aiter's source and disassembly. docs/adapters.md lists the keys.
#include "sweep/tables/row_keys.h"

#include <algorithm>
#include <cstdlib>

#include "sweep/tables/readers.h"

namespace fp8check {
namespace {

// pandas may have made 3.0 of 3, or nan of an empty cell.
int64_t whole_cell(const Keys& row, const std::string& column) {
  return std::strtol(value_or(row, column).c_str(), nullptr, 10);
}

std::string library_of(const Keys& row) { return lower_case(value_or(row, "libtype", "ck")); }

// The FP8 and int8 assembly kernels keep the high half of each f32, and so does CK-tile on a GPU
// with no instruction that converts to bf16. The 16-bit assembly kernels round.
bool truncates_to_bf16(const Keys& row, const std::string& arch) {
  const std::string library = library_of(row);
  return value_or(row, "table").starts_with("a8w8") &&
         (library == "asm" || (library == "cktile" && arch == "gfx942"));
}

// Every kernel takes the SiLU from the f32 sums, and adds the experts' results atomically. CK's
// first stage then stores 16 bits, where the assembly kernels quantize at once, in their own way. A
// kernel of one stage adds each slice of the second product by itself.
Keys expert_keys(const Keys& row) {
  const bool one_stage =
      whole_cell(row, "run_1stage") != 0 || lower_case(value_or(row, "run_1stage")) == "true";
  const bool assembly =
      one_stage || value_or(row, "kernelName1").find("fmoe_stage1") != std::string::npos;
  Keys keys{{"gate_up", "f32"},
            {"rounds", assembly ? "none" : "last"},
            {"sum", one_stage ? "atomic-slices" : "atomic"},
            {"deterministic", "false"}};
  if (assembly) keys["second_recipe"] = "aiter-asm";
  return keys;
}

}  // namespace

int64_t atomic_splits_of(const Keys& row) {
  const std::string table = value_or(row, "table");
  if (table.ends_with("GEMM-A16W16-ATOMIC"))
    return std::max<int64_t>(whole_cell(row, "NUM_KSPLIT"), 1);
  const std::string library = library_of(row);
  const int64_t split = whole_cell(row, "splitK");
  if (library == "asm") return std::max<int64_t>(split, 1);
  // aiter does not pass splitK to the CK kernels of its other tables.
  const bool is_exponent = (library == "ck" || library == "cktile") &&
                           tables::has({"a8w8", "a8w8_bpreshuffle", "a8w8_blockscale"}, table);
  return is_exponent ? int64_t{1} << std::clamp<int64_t>(split, 0, 30) : 1;
}

Keys aiter_row_keys(const Keys& row, const std::string& arch, const std::string& out_dtype) {
  if (value_or(row, "table") == "fmoe") return expert_keys(row);
  Keys keys;
  if (const int64_t splits = atomic_splits_of(row); splits > 1) {
    keys = {
        {"partials", out_dtype}, {"splits", std::to_string(splits)}, {"deterministic", "false"}};
  }
  if (out_dtype == "bf16" && truncates_to_bf16(row, arch)) keys["out_rounding"] = "toward-zero";
  return keys;
}

}  // namespace fp8check
