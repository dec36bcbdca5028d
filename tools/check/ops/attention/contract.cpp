#include "ops/attention/contract.h"

#include <fmt/format.h>

#include <cmath>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "ops/attention/tensors.h"

namespace fp8check {
namespace {

// In the order of their enumerations.
const Names kCausalNames{"false", "true", "top-left"};
const Names kPrescale{"none", "q", "qk"};

Dtype dequantized_dtype(const Case& contract) {
  return contract.keys.at("dequantize") == "none" ? Dtype::f32 : dtype_key(contract, "dequantize");
}

void read_weights(const Case& from, AttentionContract& contract) {
  const bool fnuz = format_of(dtype_key(from, "v_dtype")).specials == Specials::fnuz;
  const Dtype e4m3 = fnuz ? Dtype::e4m3fnuz : Dtype::e4m3fn;
  contract.weights = from.keys.at("p_dtype") == "e4m3" ? e4m3 : dtype_key(from, "p_dtype");
  const std::optional<double> p_scale = number_key(from, "p_scale");
  if (from.keys.at("p_scale") == "any") {
    contract.any_p_scale = true;
    contract.p_scale = pow2(exponent_of(largest(e4m3)));
    return;
  }
  // Nothing is gained by scaling 16-bit weights tile by tile.
  contract.p_scale_per_tile = !p_scale && is_fp8(contract.weights);
  contract.p_scale = p_scale.value_or(contract.p_scale_per_tile ? largest(e4m3) : 1);
  const double most = std::min(largest(contract.weights), 0x1p15);
  if (contract.p_scale < 1 || contract.p_scale > most) {
    throw Error(fmt::format("p_scale={} is out of range: for weights in {} it must be from 1 to {}",
                            from.keys.at("p_scale"), name_of(contract.weights), most));
  }
}

}  // namespace

std::vector<Key> attention_keys(const Arch& arch, const std::string& k, const std::string& v) {
  std::vector<Dtype> queries = fp8_dtypes();
  queries.insert(queries.end(), {Dtype::bf16, Dtype::f16});
  return {{"q_dtype", dtype_choices(arch.e4m3, queries), "q"},
          {"k_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), k},
          {"v_dtype", dtype_choices(arch.e4m3, fp8_dtypes()), v},
          {"out_dtype", {"bf16", "f16", "f32"}, "out"},
          {"softmax_scale", {"auto"}, "", true},
          {"causal", kCausalNames},
          {"window", {"0", "none", "-1"}, "", true},
          {"p_dtype", {"e4m3", "bf16", "f16"}},
          {"p_scale", {"any", "per-tile"}, "", true},
          {"dequantize", {"none", "bf16", "f16"}},
          {"prescale", kPrescale},
          {"score_dtype", {"f32", "bf16", "f16"}},
          {"accumulate", {"promoted", "fast"}},
          {"partials", {"f32", "bf16", "f16"}},
          unit_key(),
          scales_key(),
          {"q_lens", {"false", "true"}}};
}

void infer_attention_keys(Case& partial) {
  Keys& keys = partial.keys;
  if (keys.contains("q_dtype") && is_fp8(dtype_key(partial, "q_dtype"))) {
    keys.try_emplace("k_dtype", keys.at("q_dtype"));
  }
  if (keys.contains("k_dtype")) {
    for (const char* key : {"q_dtype", "v_dtype"}) keys.try_emplace(key, keys.at("k_dtype"));
  }
  if (keys.contains("dequantize") && keys.at("dequantize") != "none") {
    for (const char* key : {"p_dtype", "out_dtype"}) keys.try_emplace(key, keys.at("dequantize"));
  }
  // 16-bit weights have the range to need no p_scale.
  std::string& p_scale = keys.try_emplace("p_scale", "any").first->second;
  if (p_scale == "any" && keys.contains("p_dtype") && keys.at("p_dtype") != "e4m3") p_scale = "1";
  if (keys.contains("window") && integer_key(partial, "window").value_or(0) <= 0) {
    keys["window"] = "0";
  }
  // A kernel is handed a number, and so is whoever reads a file.
  const auto q = partial.tensors.find("q");
  std::string& scale = keys.try_emplace("softmax_scale", "auto").first->second;
  if (scale == "auto" && q != partial.tensors.end() && q->second.shape().size() == 4 &&
      q->second.shape()[3] > 0) {
    scale = fmt::to_string(1 / std::sqrt(static_cast<double>(q->second.shape()[3])));
  }
  // A file may leave out the scale of a 16-bit q, but a kernel always gets one.
  if (q != partial.tensors.end() && !is_fp8(q->second.dtype())) {
    const float one = 1;
    partial.tensors.try_emplace("q_scale", Tensor::copy_of(Dtype::f32, {1}, &one));
  }
}

AttentionContract attention_contract(const Case& from, int64_t d) {
  using Contract = AttentionContract;
  Contract contract;
  contract.softmax_scale =
      number_key(from, "softmax_scale").value_or(1 / std::sqrt(static_cast<double>(d)));
  contract.causal = enum_key<Contract::Causal>(from, "causal", kCausalNames);
  contract.window = integer_key(from, "window").value_or(0);
  contract.dequantize = dequantized_dtype(from);
  contract.prescale = enum_key<Contract::Prescale>(from, "prescale", kPrescale);
  contract.scores = dtype_key(from, "score_dtype");
  read_weights(from, contract);
  contract.promoted = from.keys.at("accumulate") == "promoted";
  contract.partials = dtype_key(from, "partials");
  contract.out = dtype_key(from, "out_dtype");

  if (contract.dequantize == Dtype::f32) {
    if (contract.prescale == Contract::Prescale::qk)
      throw Error("prescale=qk needs dequantize=bf16 or f16");
  } else if (is_fp8(contract.weights)) {
    throw Error("p_dtype=e4m3 needs dequantize=none, since the weights multiply FP8 values");
  }
  if (contract.scores != Dtype::f32 &&
      (contract.scores != contract.dequantize || contract.prescale == Contract::Prescale::q)) {
    throw Error(fmt::format("score_dtype={0} needs dequantize={0}, and prescale=none or qk",
                            name_of(contract.scores)));
  }
  return contract;
}

LogitUnits logit_units(const Case& contract) {
  const Dtype early = dequantized_dtype(contract);
  const Dtype q = early == Dtype::f32 ? dtype_key(contract, "q_dtype") : early;
  Case product = contract_like(contract, contract.kernel, contract.keys);
  product.keys["a_dtype"] = name_of(q);
  product.keys["b_dtype"] = is_fp8(q) ? contract.keys.at("k_dtype") : name_of(q);
  return {units_of(product), demanded_unit(product)};
}

}  // namespace fp8check
