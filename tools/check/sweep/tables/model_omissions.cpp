#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "io/model_files.h"
#include "io/text.h"
#include "sweep/tables/json_table.h"

namespace fp8check::tables {
namespace {

using Json = nlohmann::json;

struct ModelPart {
  std::string name;
  Names starts;  // of the keys that show it
};

const std::vector<ModelPart>& parts() {
  static const std::vector<ModelPart> all{
      {"the vision tower", {"vision_config", "visual"}},
      {"the audio encoder", {"audio_config"}},
      {"the Mamba layers", {"mamba_d_", "mamba_n", "mamba_head", "ssm_state", "state_size"}},
      {"the linear attention layers", {"linear_attn", "linear_key", "linear_num", "linear_value"}},
      {"the sparse attention's indexer",
       {"index_n_heads", "index_head", "sparse_attention_config"}},
      {"the KV compressor", {"compress_ratios", "compress_rates"}},
      {"the attention layers that have other heads",
       {"swa_head", "swa_num", "swa_v_", "global_head", "num_global_"}},
      {"the attention's output gate", {"mla_use_output_gate", "attention_output_gate"}},
      {"the hyper-connections", {"hc_mult"}},
      {"the Engram layers", {"engram_"}},
      {"the layers that have sizes of their own", {"block_configs", "per_layer_config"}},
      {"the multi-token prediction layers", {"num_nextn", "num_mtp", "mtp_num", "dspark_"}},
      {"the experts' router",
       {"n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"}},
      {"the output head", {"vocab_size"}}};
  return all;
}

// Whether a key looks as if it gave the shape of some linear layer.
bool sizes_a_layer(const std::string& key) {
  const Names words = split(key, "_");
  const auto says = [&](const Names& some) {
    return std::ranges::find_first_of(words, some) != words.end();
  };
  return says({"size", "dim", "rank", "heads", "config"}) &&
         !says({"chunk", "window", "rope", "rotary", "block", "ngram", "ep", "step", "qk", "kernel",
                "vocab", "quantization", "compression"});
}

}  // namespace

Names omissions_of(const Source& source, const Json& whole, const Json& language_model,
                   const std::set<std::string>& used) {
  std::set<std::string> unused;
  for (const auto& item : language_model.items()) {
    const Json& value = item.value();
    if (!value.empty() && value != 0 && value != false && !used.contains(item.key())) {
      unused.insert(item.key());
    }
  }
  for (const auto& item : whole.items()) {
    const Json& value = item.value();
    if (value.is_object() && !value.empty() && &value != &language_model) unused.insert(item.key());
  }
  Names left_out;
  for (const ModelPart& part : parts()) {
    const auto shows = [&](const std::string& key) {
      return std::ranges::any_of(part.starts,
                                 [&](const auto& start) { return key.starts_with(start); });
    };
    const auto key = std::ranges::find_if(unused, shows);
    if (key == unused.end()) continue;
    left_out.push_back(fmt::format("{} ({})", part.name, shortened(*key, 40)));
    std::erase_if(unused, shows);
  }
  Names warnings;
  if (!left_out.empty()) {
    warnings.push_back(
        source.say(1, fmt::format("the sweep leaves out {}", fmt::join(left_out, ", "))));
  }
  std::erase_if(unused, std::not_fn(sizes_a_layer));
  if (!unused.empty()) {
    warnings.push_back(source.say(source.line_of(*unused.begin()),
                                  "no row has a shape from these keys, so any layer that they "
                                  "describe is left out: " +
                                      list_of_modules({unused.begin(), unused.end()})));
  }
  return warnings;
}

}  // namespace fp8check::tables
