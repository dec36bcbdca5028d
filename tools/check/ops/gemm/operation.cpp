// A GEMM's keys and tensors.
#include "ops/gemm/operation.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/gemm/subnormals.h"
#include "quant/layout.h"

namespace fp8check {

namespace {

// The types that a file may hold. Powers of two are often kept in floats, unless they are packed.
std::vector<Dtype> scale_dtypes(ScaleKind kind, Layout layout) {
  if (layout == Layout::packed_ue8m0) return {Dtype::int32};
  if (needs_e8m0(layout)) return {Dtype::e8m0, Dtype::uint8};
  if (kind == ScaleKind::any) return float_dtypes();
  return {Dtype::e8m0, Dtype::uint8, Dtype::f32};
}

}  // namespace

GemmOperation::GemmOperation(GemmVariant variant)
    : Operation({variant.name, variant.summary, variant.golden_shape, gemm_fault_model}),
      variant_(std::move(variant)) {}

ScaleBlocks GemmOperation::scale_blocks(const Case& contract) const {
  return variant_.scale_blocks == nullptr ? ScaleBlocks{} : variant_.scale_blocks(contract);
}

GemmStorage GemmOperation::storage(const Case& contract) const {
  const auto layout = [&](const char* key) { return parse_layout(contract.keys.at(key)); };
  return {dtype_key(contract, "a_dtype"), dtype_key(contract, "b_dtype"), layout("b_layout"),
          layout("a_scale_layout"),       layout("b_scale_layout"),       scale_blocks(contract),
          flag_key(contract, "bias"),     flag_key(contract, "batched")};
}

GemmContract gemm_contract(const Case& contract) {
  // An integer unit loses nothing, however long it runs.
  const bool promoted =
      contract.keys.at("accumulate") == "promoted" || is_integer(dtype_key(contract, "a_dtype"));
  return {dtype_key(contract, "out_dtype"), promoted, dtype_key(contract, "partials"),
          integer_key(contract, "splits").value_or(0),
          contract.keys.at("bias_add") == "after-round"};
}

std::vector<Key> GemmOperation::keys(const Arch& arch) const {
  const std::vector<Dtype>& operands = variant_.operands;
  const bool has_fp8 = std::count(operands.begin(), operands.end(), arch.e4m3) > 0;
  const Names dtypes = dtype_choices(has_fp8 ? arch.e4m3 : operands.front(), operands);
  const Names layouts = variant_.scale_blocks != nullptr ? scale_layouts() : Names{"row-major"};
  std::vector<Key> all{
      {"a_dtype", dtypes, "a"},
      {"b_dtype", dtypes, "b"},
      {"out_dtype", {"bf16", "f16", "f32"}, "out"},
      {"b_layout", {"row-major", "preshuffle-16x16"}},
      {"a_scale_layout", layouts},
      {"b_scale_layout", layouts},
      {"accumulate", variant_.fast && arch.scales_in_unit() ? Names{"fast", "promoted"}
                                                            : Names{"promoted", "fast"}},
      {"partials", {"f32", "bf16", "f16"}},
      {"splits", {"any"}, "", true},
      {"deterministic", {"true", "false"}},
      {"bias", {"false", "true"}},
      {"bias_add", {"f32", "after-round"}},
      {.name = kSubnormalsKey, .choices = {"any", "kept"}, .optional = true},
      unit_key()};
  if (variant_.batches) all.push_back({"batched", {"false", "true"}});
  all.insert(all.end(), variant_.keys.begin(), variant_.keys.end());
  return all;
}

void GemmOperation::infer_keys(Case& partial) const {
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
  if (variant_.batches && a != partial.tensors.end() && a->second.shape().size() > 2) {
    partial.keys.try_emplace("batched", "true");
  }
  variant_.infer_keys(partial);
}

void GemmOperation::check_keys(const Case& contract) const {
  const GemmStorage stored = storage(contract);
  const Dtype a = stored.a;
  const Dtype b = stored.b;
  if (a != b && !(is_fp8(a) && is_fp8(b))) {
    throw Error(fmt::format("only FP8 formats can be mixed, but 'a' is {} and 'b' is {}",
                            name_of(a), name_of(b)));
  }
  if (gemm_contract(contract).partials != Dtype::f32 && keeps_f32_subnormals(contract)) {
    throw Error(fmt::format("{}=kept needs partials=f32", kSubnormalsKey));
  }
  demanded_unit(contract);
  if (stored.b_layout != Layout::row_major && size_of(b) != 1) {
    throw Error(fmt::format("preshuffle-16x16 holds one-byte weights, not {}", name_of(b)));
  }
  const ScaleBlocks& blocks = stored.blocks;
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

Signature GemmOperation::signature_for(const Case& contract) const {
  check_keys(contract);
  return declare(contract);
}

Signature GemmOperation::declare(const Case& contract) const {
  const GemmStorage stored = storage(contract);
  const ScaleBlocks& blocks = stored.blocks;
  const auto matrices = [&](const Axis& rows, const Axis& columns) {
    return stored.batched ? std::vector<Axis>{"B", rows, columns} : std::vector{rows, columns};
  };
  const auto scales = [&](const std::string& name, const Axis& rows, int64_t per, Layout layout) {
    const std::vector<Dtype> dtypes = scale_dtypes(blocks.kind, layout);
    if (per == kWhole) return single_element(contract, name, dtypes);
    return TensorDeclaration{
        .name = name,
        .dtypes = dtypes,
        .axes = matrices(rows / per, blocks.k == kWhole ? Axis(1) : Axis("K") / blocks.k),
        .layout = layout,
        .because = fmt::format(" and {}_layout={}", name, contract.keys.at(name + "_layout"))};
  };
  const bool plain_b = stored.b_layout == Layout::row_major;
  Signature declared{
      .dimensions = {{"M", 70, 16384}, {"N", 150, 32768}, {"K", 420, 32768}},
      .tensors = {{"a", {stored.a}, matrices("M", "K"), kStrided},
                  {"b", {stored.b}, matrices("N", "K"), plain_b, {}, stored.b_layout},
                  {"bias", float_dtypes(), {"N"}, false, KeyValue{"bias", "true"}},
                  {"out", {dtype_key(contract, "out_dtype")}, matrices("M", "N"), kStrided}},
      .work_dimensions = {"B", "M", "N", "K"},
      .units = UnitUse::replayed};
  if (variant_.batches) declared.dimensions.insert(declared.dimensions.begin(), batch_dimension());
  if (blocks.kind != ScaleKind::none) {
    declared.tensors.insert(declared.tensors.begin() + 2,
                            {scales("a_scale", "M", blocks.a_rows, stored.a_scale_layout),
                             scales("b_scale", "N", blocks.b_rows, stored.b_scale_layout)});
  }
  declared.dimension("K").multiple = variant_.k_multiple;
  if (!plain_b) {
    declared.dimension("N").demand_multiple(16, "b_layout=preshuffle-16x16");
    declared.dimension("K").demand_multiple(32, "b_layout=preshuffle-16x16");
  }
  return declared;
}

}  // namespace fp8check
