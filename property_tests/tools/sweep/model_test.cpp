// A model's config.json, as its layers and their quantization.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <set>

#include "sweep/tables/table.h"
#include "tools/command.h"

namespace fp8check::testing::model_test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::IsSupersetOf;

constexpr const char* kFp8 = R"("quant_method": "fp8", "weight_block_size": [128, 128])";
constexpr const char* kPerTensor = R"(a8w8 {"a_scale_per": "tensor", "b_scale_per": "tensor"})";

class ModelConfig : public Command {
 protected:
  // A model that leaves nothing to guess. Of two members with one key, the later one counts.
  [[nodiscard]] std::string config(const std::string& members) const {
    return written("config.json",
                   fmt::format(R"({{"model_type": "llama", "dtype": "bfloat16", "hidden_size": 512,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32,
        "intermediate_size": 1280{}{}}})",
                               members.empty() ? "" : ",\n", members));
  }
  [[nodiscard]] TuningTable read(const std::string& members = "", int64_t tp = 1) const {
    return read_tables({config(members)}, {"", tp});
  }
  [[nodiscard]] TuningTable quantized(const std::string& members) const {
    return read(fmt::format(R"("quantization_config": {{{}}})", members));
  }
};

// Each contract that the rows have, or why they are skipped.
std::set<std::string> contracts(const TuningTable& table) {
  std::set<std::string> all;
  for (const TuningRow& row : table.rows) {
    all.insert(row.unsupported.empty() ? fmt::format("{} {}", row.kernel, row.keys)
                                       : row.unsupported);
  }
  return all;
}

// The names of the rows with one token.
Names layers(const TuningTable& table, bool skipped = false) {
  Names names;
  for (const TuningRow& row : table.rows) {
    if (row.shape[0] == 1 && row.unsupported.empty() != skipped) names.push_back(row.name);
  }
  return names;
}

std::string group(const std::string& weights, const std::string& inputs) {
  return fmt::format(R"("config_groups": {{"g": {{"weights": {}, "input_activations": {}}}}})",
                     weights, inputs);
}

TEST_F(ModelConfig, PythonsNonFiniteNumbersAreTaken) {
  const TuningTable table = read(R"("limit": [NaN, Infinity, -Infinity], "note": "\" NaN \\")");
  EXPECT_THAT(layers(table),
              ElementsAre("qkv-1x384x512", "o-1x512x256", "gate_up-1x2560x512", "down-1x512x1280"));
  EXPECT_THAT(table.warnings, IsEmpty());
  expect_refusal("sweep --list " + config(R"("head_dim": Infinity)"), "head_dim is 'Infinity'");
  expect_refusal("sweep --list " + config("\"a\": [NaN, NaN, NaN, NaN],\n\n\"b\": nan\n"),
                 "config.json:6: it is not JSON");
}

TEST_F(ModelConfig, TheQuantizationIsFoundWhereverItIsSaved) {
  const std::string by_channel = group(R"({"type": "float", "strategy": "channel"})",
                                       R"({"type": "float", "strategy": "token"})");
  EXPECT_THAT(contracts(read(R"("compression_config": {)" + by_channel + "}")),
              ElementsAre("a8w8 {}"));
  EXPECT_THAT(contracts(read(R"("quantization": {"bits": 4})")), ElementsAre(HasSubstr("unnamed")));

  std::ignore = written("quantize_config.json", R"({"bits": 4})");
  EXPECT_THAT(contracts(read()), ElementsAre(HasSubstr("quantize_config.json")));
  const std::string beside = written(
      "hf_quant_config.json", R"({"amax": Infinity, "quantization": {"quant_algo": "FP8"}})");
  EXPECT_THAT(contracts(read()), ElementsAre(kPerTensor));
  EXPECT_THAT(contracts(quantized(by_channel)), ElementsAre("a8w8 {}"));
  expect_refusal("sweep --list " + beside, "name the model's config.json");
  std::ignore = written("hf_quant_config.json", "{");
  expect_refusal("sweep --list " + config(""), "hf_quant_config.json: it is not JSON");
}

TEST_F(ModelConfig, EachSchemeThatIsModelledHasItsContract) {
  const std::string by_128 = R"({"type": "float", "strategy": "group", "group_size": 128})";
  const std::string mx = R"({"type": "float", "group_size": 32, "scale_dtype": "torch.uint8"})";
  const std::vector<std::pair<std::string, std::string>> schemes{
      {R"("quant_method": "fp8", "activation_scheme": "static")", kPerTensor},
      {R"("quant_method": "fbgemm_fp8")", "a8w8 {}"},
      {R"("quant_method": "mxfp8")", R"(mxfp8 {"block": "1x32"})"},
      {R"("quant_method": "w8a8_int8")", R"(a8w8 {"a_dtype": "int8"})"},
      {R"("quant_algo": "FP8_PER_CHANNEL_PER_TOKEN")", "a8w8 {}"},
      {group(R"({"type": "int", "strategy": "channel"})", R"({"type": "int"})"),
       R"(a8w8 {"a_dtype": "int8", "a_scale_per": "tensor"})"},
      {group(R"({"type": "float", "strategy": "block", "block_structure": "128x128"})", by_128),
       R"(blockscale {"block": "128x128"})"},
      {group(by_128, by_128), R"(blockscale {"block": "1x128"})"},
      {group(mx, mx), R"(mxfp8 {"block": "1x32"})"},
      {R"("quant_method": "quark", "global_quant_config": {
          "weight": {"dtype": "fp8_e4m3", "qscheme": "per_tensor"},
          "input_tensors": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}})",
       R"(a8w8 {"b_scale_per": "tensor"})"}};
  for (const auto& [scheme, contract] : schemes) {
    const TuningTable table = quantized(scheme);
    EXPECT_THAT(contracts(table), ElementsAre(contract)) << scheme;
    EXPECT_THAT(table.warnings, IsEmpty()) << scheme;
  }
  EXPECT_THAT(contracts(read(R"("dtype": "float16")")),
              ElementsAre(R"(a16w16 {"a_dtype": "f16", "out_dtype": "f16"})"));
}

TEST_F(ModelConfig, AnyOtherSchemeIsSkippedByName) {
  const std::string fp8 = R"({"num_bits": 8, "type": "float"})";
  const std::vector<std::pair<std::string, std::string>> schemes{
      {R"("quant_method": "awq", "bits": 4)", "awq"},
      {R"("quant_method": "gptq", "bits": 8)", "gptq"},
      {R"("quant_method": "modelopt", "quant_algo": "NVFP4")", "nvfp4"},
      {R"("quant_method": "fp8", "fmt": "e5m2")", "e5m2 weights"},
      {R"("quant_method": "fp8", "weight_block_size": [96, 96])", "per 96x96"},
      {group(fp8, "null"), "with 16-bit activations"},
      {group(R"({"num_bits": 4, "type": "int"})", fp8), "int4 weights"},
      {group(R"({"num_bits": 8})", R"({"symmetric": false})"), "asymmetric int8 activations"}};
  for (const auto& [scheme, name] : schemes) {
    EXPECT_THAT(contracts(quantized(scheme)),
                ElementsAre(AllOf(HasSubstr("no model of"), HasSubstr(name))));
  }
  EXPECT_THAT(contracts(read(R"("dtype": "float8_e4m3fn")")), ElementsAre(HasSubstr("no model")));
}

TEST_F(ModelConfig, ExpertsOfAnotherTypeAreSkippedAndTheSharedOneIsNot) {
  for (const char* members : {R"("expert_dtype": "fp4", "quantization_config": {)",
                              R"("quantization_config": {"expert_dtype": "fp4",)",
                              R"("quantization_config": {"moe_quant_algo": "NVFP4",)"}) {
    const TuningTable table = read(fmt::format(
        R"("moe_intermediate_size": 640, "n_shared_experts": 1, {}{}}})", members, kFp8));
    EXPECT_THAT(layers(table, true),
                ElementsAre("expert_gate_up-1x1280x512", "expert_down-1x512x640"));
    EXPECT_THAT(layers(table),
                IsSupersetOf({"shared_gate_up-1x1280x512", "shared_down-1x512x640"}));
    EXPECT_THAT(contracts(table), Contains(HasSubstr("fp4")));
  }
}

TEST_F(ModelConfig, MixedPrecisionHasRowsForEachScheme) {
  for (const char* members : {R"("config_groups": {
           "a": {"targets": ["layers.10.attn"], "weights": {"num_bits": 8, "type": "float"},
                 "input_activations": {"type": "float"}},
           "b": {"targets": ["mlp"], "weights": {"num_bits": 4, "type": "float"}}})",
                              R"("quant_algo": "MIXED_PRECISION", "quantized_layers": {
           "layers.10.attn": {"quant_algo": "FP8"}, "mlp": {"quant_algo": "NVFP4"}})"}) {
    const TuningTable table = quantized(members);
    EXPECT_THAT(contracts(table), ElementsAre(kPerTensor, HasSubstr("no model of")));
    EXPECT_THAT(layers(table, true), Contains("down_2-1x512x1280"));
    EXPECT_THAT(table.warnings,
                ElementsAre(AllOf(HasSubstr("mixes"), HasSubstr("for layers.N.attn;"),
                                  HasSubstr("for mlp"))));
  }
}

TEST_F(ModelConfig, ModulesThatAreNotQuantizedAreNamed) {
  for (const char* key :
       {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude"}) {
    const auto warnings = [&](const char* modules) {
      return quantized(fmt::format(R"({}, "{}": [{}])", kFp8, key, modules)).warnings;
    };
    EXPECT_THAT(
        warnings(R"("lm_head", "l.0.mlp.gate", "l.0.o_proj", "l.12.o_proj", "re:.*attn.*")"),
        ElementsAre(AllOf(HasSubstr(key), ::testing::EndsWith(": l.N.o_proj, re:.*attn.*"))));
    EXPECT_THAT(warnings(R"("lm_head", "l.0.input_layernorm")"), IsEmpty());
  }
  EXPECT_THAT(quantized(R"("config_groups": {"g": {"targets": ["re:.*mlp.*"], "weights": {},
                           "input_activations": {}}})")
                  .warnings,
              ElementsAre(HasSubstr("only for re:.*mlp.*")));
}

TEST_F(ModelConfig, WhatIsLeftOutOrGuessedIsNamed) {
  const std::vector<std::pair<std::string, std::string>> named{
      {R"("vocab_size": 1000)", "leaves out the output head"},
      {R"("vision_config": {"hidden_size": 64})", "the vision tower"},
      {R"("mamba_d_state": 16)", "the Mamba layers"},
      {R"("linear_key_head_dim": 128)", "the linear attention layers"},
      {R"("index_n_heads": 64)", "indexer"},
      {R"("swa_num_key_value_heads": 8)", "other heads"},
      {R"("adapter_rank": 64)", "left out: adapter_rank"},
      {R"("model_type": "novel")", "does not know the model_type 'novel'"},
      {R"("model_type": null)", "no model_type"},
      {R"("head_dim": null)", "no head_dim, which is taken to be 64"},
      {R"("num_key_value_heads": null)", "no num_key_value_heads, which is taken to be 8"},
      {R"("intermediate_size": null)", "its MLPs are left out"},
      {R"("dtype": "float32")", "float32, so its 16-bit values are taken to be bf16"},
      {R"("quantization_config": {"quant_method": "fp8"})", "--set a_scale_per=token"},
      {fmt::format(R"("quantization_config": {{{}, "scale_fmt": "ue8m0"}})", kFp8),
       "--set scale_dtype=e8m0"}};
  for (const auto& [members, what] : named) {
    EXPECT_THAT(read(members).warnings, ElementsAre(HasSubstr(what))) << members;
  }
}

TEST_F(ModelConfig, NemotronHHasMambaLayersAndLatentExpertsWithNoGate) {
  const std::string hybrid = R"("model_type": "nemotron_h", "hybrid_override_pattern": "M*E",
      "mamba_num_heads": 16, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 128,
      "moe_intermediate_size": 320, "moe_latent_size": 128, "n_shared_experts": 1,
      "moe_shared_expert_intermediate_size": 768)";
  // The Mamba layer's input is 1024 + 1024 + 256 + 256 + 16 wide.
  EXPECT_THAT(
      layers(read(hybrid)),
      ElementsAre("qkv-1x384x512", "o-1x512x256", "expert_up-1x320x128", "expert_down-1x128x320",
                  "shared_up-1x768x512", "shared_down-1x512x768", "latent_in-1x128x512",
                  "latent_out-1x512x128", "mamba_in-1x2576x512", "mamba_out-1x512x1024"));
  EXPECT_THAT(layers(read(hybrid, 4)), Contains("mamba_in-1x772x512"));
  EXPECT_THAT(layers(read(hybrid + R"(, "hybrid_override_pattern": "M-E")")),
              Contains("up-1x1280x512"));
}

TEST_F(ModelConfig, EachFamilyHasItsOwnShapes) {
  const std::vector<std::pair<std::string, std::string>> families{
      {R"("model_type": "qwen3_next")", "qkv-1x640x512"},
      {R"("attn_output_gate": true)", "qkv-1x640x512"},
      {R"("v_head_dim": 16)", "qkv-1x352x512"},
      {R"("v_head_dim": 16)", "o-1x512x128"},
      {R"("model_type": "starcoder2")", "up-1x1280x512"},
      {R"("moe_intermediate_size": 64, "mlp_layer_types": ["dense", "sparse"])", "down-1x512x1280"},
      {R"("moe_intermediate_size": 64, "moe_layer_freq": [0, 1])", "down-1x512x1280"},
      {R"("moe_intermediate_size": 64, "num_shared_experts": 3)", "shared_down-1x512x192"},
      {R"("interleave_moe_layer_step": 2, "intermediate_size_mlp": 96)", "dense_down-1x512x96"}};
  for (const auto& [members, layer] : families) {
    EXPECT_THAT(layers(read(members)), Contains(layer)) << members;
  }
}

}  // namespace
}  // namespace fp8check::testing::model_test
