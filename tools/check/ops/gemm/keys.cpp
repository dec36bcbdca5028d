// A GEMM's contract.
#include <fmt/format.h>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/gemm/operation.h"
#include "ops/gemm/subnormals.h"
#include "quant/layout.h"

namespace fp8check {

const GemmOperation& gemm_operation_of(const Case& contract) {
  return dynamic_cast<const GemmOperation&>(find_operation(contract.kernel));
}

GemmContract gemm_contract(const Case& contract) {
  // An integer unit loses nothing, however long it runs.
  const bool promoted =
      contract.keys.at("accumulate") == "promoted" || is_integer(dtype_key(contract, "a_dtype"));
  return {dtype_key(contract, "out_dtype"), promoted, dtype_key(contract, "partials"),
          integer_key(contract, "splits").value_or(0),
          contract.keys.at("bias_add") == "after-round"};
}

ScaleBlocks blocks_by_key(const Case& contract, ScaleKind kind) {
  const std::string& block = contract.keys.at("block");
  return {1, std::stoll(block), std::stoll(block.substr(block.find('x') + 1)), kind};
}

void infer_row_blocks(Case& partial, int64_t k) {
  if (!partial.tensors.contains("b") || !partial.tensors.contains("b_scale")) return;
  const Shape& b = partial.tensors.at("b").shape();
  if (b.size() != 2) return;
  const auto named = partial.keys.find("b_scale_layout");
  const Layout layout =
      named == partial.keys.end() ? Layout::row_major : parse_layout(named->second);
  const auto fits = [&](int64_t rows) {
    return partial.tensors.at("b_scale").shape() == stored_shape(layout, rows, ceil_div(b[1], k));
  };
  if (fits(b[0]) && !fits(ceil_div(b[0], k))) {
    partial.keys.try_emplace("block", fmt::format("1x{}", k));
  }
}

std::vector<Key> GemmOperation::keys(const Arch& arch) const {
  const std::vector<Dtype>& operands = traits_.operands;
  const bool has_fp8 = std::count(operands.begin(), operands.end(), arch.e4m3) > 0;
  const Names dtypes = dtype_choices(has_fp8 ? arch.e4m3 : operands.front(), operands);
  const Names layouts = traits_.scaled ? scale_layouts() : Names{"row-major"};
  std::vector<Key> all{
      {"a_dtype", dtypes, "a"},
      {"b_dtype", dtypes, "b"},
      {"out_dtype", {"bf16", "f16", "f32"}, "out"},
      {"b_layout", {"row-major", "preshuffle-16x16"}},
      {"a_scale_layout", layouts},
      {"b_scale_layout", layouts},
      {"accumulate",
       traits_.fast && arch.scales_in_unit ? Names{"fast", "promoted"} : Names{"promoted", "fast"}},
      {"partials", {"f32", "bf16", "f16"}},
      {"splits", {"any"}, "", true},
      {"deterministic", {"true", "false"}},
      {"bias", {"false", "true"}},
      {"bias_add", {"f32", "after-round"}},
      {.name = kSubnormalsKey, .choices = {"any", "kept"}, .optional = true},
      unit_key()};
  if (traits_.batches) all.push_back({"batched", {"false", "true"}});
  return all;
}

void GemmOperation::infer_keys(Case& partial) const {
  if (partial.tensors.contains("bias")) partial.keys.try_emplace("bias", "true");
  const auto partials = partial.keys.find("partials");
  if (partials != partial.keys.end() && partials->second != "f32") {
    partial.keys.try_emplace("deterministic", "false");
  }
  for (const auto& [given, other] : {std::pair("a_dtype", "b_dtype"), {"b_dtype", "a_dtype"}}) {
    if (partial.keys.contains(given) && !is_fp8(dtype_key(partial, given))) {
      partial.keys.try_emplace(other, partial.keys.at(given));
    }
  }
  const auto a = partial.tensors.find("a");
  if (traits_.batches && a != partial.tensors.end() && a->second.shape().size() > 2) {
    partial.keys.try_emplace("batched", "true");
  }
}

void GemmOperation::check_keys(const Case& contract) const {
  const Dtype a = dtype_key(contract, "a_dtype");
  const Dtype b = dtype_key(contract, "b_dtype");
  if (a != b && !(is_fp8(a) && is_fp8(b))) {
    throw Error(fmt::format("only FP8 formats can be mixed, but 'a' is {} and 'b' is {}",
                            name_of(a), name_of(b)));
  }
  if (gemm_contract(contract).partials != Dtype::f32 && keeps_f32_subnormals(contract)) {
    throw Error(fmt::format("{}=kept needs partials=f32", kSubnormalsKey));
  }
  demanded_unit(contract);
  if (contract.tensors.contains("bias") && contract.keys.at("bias") == "false") {
    throw Error("there is a tensor 'bias', but bias=false");
  }
  if (contract.keys.at("b_layout") != "row-major" && size_of(b) != 1) {
    throw Error(fmt::format("preshuffle-16x16 holds one-byte weights, not {}", name_of(b)));
  }
  const ScaleBlocks blocks = scale_blocks(contract);
  for (const auto& [key, rows] :
       {std::pair("a_scale_layout", blocks.a_rows), {"b_scale_layout", blocks.b_rows}}) {
    const std::string& layout = contract.keys.at(key);
    if (needs_e8m0(parse_layout(layout)) && blocks.kind != ScaleKind::e8m0) {
      throw Error(fmt::format("{}={} holds only e8m0 scales, and these are not", key, layout));
    }
    if (rows == kWhole && layout != "row-major") {
      throw Error(
          fmt::format("one scale for a whole tensor has no layout, but {}={}", key, layout));
    }
  }
}

void GemmOperation::check_weights(const Case& contract, int64_t n, int64_t k) const {
  if (k % traits_.k_multiple != 0) {
    throw Error(fmt::format("{} needs K to be a multiple of {}, but K = {}", name(),
                            traits_.k_multiple, k));
  }
  stored_shape(parse_layout(contract.keys.at("b_layout")), n, k);
}

}  // namespace fp8check
