// The linear layers of a Hugging Face model, from its config.json.
#include "io/text.h"
#include "sweep/tables/readers.h"

namespace fp8check::tables {
namespace {

constexpr std::array<int64_t, 3> kTokens{1, 48, 512};  // from decode to prefill

// The model types whose layers were compared with their implementations. The keys of a config do
// not say whether an MLP or the attention has a gate.
constexpr std::string_view kGatedMlp =
    "cohere cohere2 deepseek_ref deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 exaone4 gemma "
    "gemma2 gemma3_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt_oss granite granitemoe "
    "kimi_k2 llama llama4_text minimax_m2 ministral ministral3 mistral mixtral olmo olmo2 olmo3 "
    "olmoe phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_vl_moe_text qwen3_vl_text seed_oss "
    "smollm3";
constexpr std::string_view kGatedAttention = "qwen3_5_moe_text qwen3_5_text qwen3_next";
constexpr std::string_view kPlainMlp = "apertus arcee gpt_neox nemotron nemotron_h phi starcoder2";

// A part of a model that a sweep has no rows for.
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

bool is_set(const Json& value) { return !value.empty() && value != 0 && value != false; }

class Model {
 public:
  Model(const Source& source, const Json& whole)
      : source_(source),
        nest_(language_model_key(whole)),
        config_(nest_.empty() ? whole : whole.at(nest_)),
        type_(text_of(member(config_, "model_type"))),
        hidden_(length("hidden_size")),
        schemes_(read_schemes(source, whole, config_)) {
    if (!is_known()) {
      source_.warn(line_of("model_type"),
                   "{}, so its layers are guessed from its keys, with a gated MLP as in Llama",
                   given("model_type")
                       ? fmt::format("fp8check does not know the model_type '{:.40}'", type_)
                       : "it has no model_type");
    }
    if (given("kv_lora_rank")) {
      add_latent_attention();
    } else {
      add_attention();
    }
    add_mlps();
    if (type_ == "nemotron_h") add_mamba();
    warn_of_omissions(whole);
  }

  Rows rows;

 private:
  [[nodiscard]] bool is(std::string_view types) const { return has(split(types, " "), type_); }
  [[nodiscard]] bool is_known() const {
    return is(kGatedMlp) || is(kGatedAttention) || is(kPlainMlp);
  }
  [[nodiscard]] int64_t line_of(const std::string& key) const {
    return source_.line_of(key, nest_.empty() ? 0 : source_.text.find('"' + nest_ + '"'));
  }
  [[nodiscard]] bool given(const std::string& key) const { return is_set(member(config_, key)); }
  // The first of a key's spellings that is given, or else the first.
  [[nodiscard]] std::string spelled(const Names& keys) const {
    const auto found = std::ranges::find_if(keys, [&](const auto& key) { return given(key); });
    return found == keys.end() ? keys.front() : *found;
  }
  [[nodiscard]] bool lists(const std::string& key, const Json& item) const {
    const Json& list = member(config_, key);
    return list.is_array() && std::find(list.begin(), list.end(), item) != list.end();
  }
  [[nodiscard]] int64_t length(const std::string& key) {
    constexpr int64_t kMost = 1 << 24;  // so that products stay in range
    if (!given(key)) source_.refuse(line_of(key), "a model needs '{}'", key);
    const int64_t value = source_.number(line_of(key), key, text_of(member(config_, key)));
    if (value > kMost) source_.refuse(line_of(key), "{} is over 2^24", key);
    used_.insert(key);
    return value;
  }
  [[nodiscard]] int64_t length(const std::string& key, int64_t usual) {
    return given(key) ? length(key) : usual;
  }
  // For a length whose default differs from one model type to another.
  [[nodiscard]] int64_t length_or_guess(const std::string& key, int64_t guess) {
    if (!given(key))
      source_.warn(line_of(key), "it has no {}, which is taken to be {}", key, guess);
    return length(key, guess);
  }
  // One GPU's part.
  [[nodiscard]] int64_t share(const std::string& key, int64_t whole) const {
    if (whole % source_.settings.tp == 0) return whole / source_.settings.tp;
    source_.refuse(line_of(key), "--tp {} does not divide {}, which is {}", source_.settings.tp,
                   key, whole);
  }
  // With more GPUs than there are KV heads or Mamba groups, each GPU has a copy of one.
  [[nodiscard]] int64_t share_or_copy(const std::string& key, int64_t whole) const {
    return source_.settings.tp % whole == 0 ? 1 : share(key, whole);
  }
  [[nodiscard]] int64_t heads() {
    return share("num_attention_heads", length("num_attention_heads"));
  }

  void add(const std::string& layer, int64_t n, int64_t k, const std::string& key,
           bool routed = false) {
    if (n > INT32_MAX || k > INT32_MAX)
      source_.refuse(line_of(key), "{} is over 2^31-1 wide", layer);
    int count = 0;
    for (const Scheme& scheme : routed ? schemes_.experts : schemes_.layers) {
      const std::string name = ++count == 1 ? layer : fmt::format("{}_{}", layer, count);
      if (!seen_.emplace(n, k, scheme.name).second) continue;
      for (const int64_t m : kTokens) {
        TuningRow& row = rows.emplace_back();
        row.name = name;
        row.origin = {source_.file, line_of(key), ""};
        row.kernel = scheme.kernel.empty() ? "gemm" : scheme.kernel;
        row.shape = {m, n, k};
        row.keys = scheme.keys;
        row.lookup = fmt::format("{} {} {} {} {}", source_.file, name, m, n, k);
        if (!scheme.kernel.empty()) continue;
        row.unsupported =
            fmt::format("fp8check has no model of {}: --kernel runs its shapes", scheme.name);
      }
    }
  }

  void add_latent_attention() {
    const int64_t plain = length("qk_nope_head_dim");
    const int64_t rope = length("qk_rope_head_dim");
    const int64_t latent = length("kv_lora_rank");
    const int64_t q_rank = length("q_lora_rank", 0);
    if (q_rank > 0) {
      add("q_a", q_rank, hidden_, "q_lora_rank");
      add("qkv_a", q_rank + latent + rope, hidden_, "q_lora_rank");
    }
    add("kv_a", latent + rope, hidden_, "kv_lora_rank");
    add("q_b", heads() * (plain + rope), q_rank > 0 ? q_rank : hidden_, "qk_nope_head_dim");
    add("kv_b", heads() * (plain + length("v_head_dim")), latent, "kv_lora_rank");
    add("o", hidden_, heads() * length("v_head_dim"), "v_head_dim");
    used_.insert({"head_dim", "num_key_value_heads"});  // which these layers do not depend on
  }

  void add_attention() {
    const int64_t all_heads = length("num_attention_heads");
    const int64_t head = length_or_guess(spelled({"head_dim", "attention_head_dim"}),
                                         std::max<int64_t>(hidden_ / all_heads, 1));
    const int64_t value = length("v_head_dim", head);
    const int64_t kv =
        share_or_copy("num_key_value_heads", length_or_guess("num_key_value_heads", all_heads));
    if (given("q_lora_rank")) {
      add("q_a", length("q_lora_rank"), hidden_, "q_lora_rank");
      add("q_b", heads() * head, length("q_lora_rank"), "q_lora_rank");
      add("kv", kv * head, hidden_, "num_key_value_heads");
    } else {
      // A gate on the attention's output is projected along with the query.
      const bool gated =
          config_.contains("attn_output_gate") ? given("attn_output_gate") : is(kGatedAttention);
      add("qkv", ((gated ? 2 : 1) * heads() + kv) * head + kv * value, hidden_,
          "num_attention_heads");
    }
    if (!given("o_lora_rank")) return add("o", hidden_, heads() * value, "num_attention_heads");
    const int64_t groups = length_or_guess("o_groups", 1);
    const int64_t rank = length("o_lora_rank");
    add("o_a", rank, std::max<int64_t>(all_heads * head / groups, 1), "o_lora_rank");
    if (groups > 1) {
      source_.warn(line_of("o_groups"),
                   "o_a is a batch of {} matrices, and is swept as one of them", groups);
    }
    add("o_b", hidden_, share("o_lora_rank", groups * rank), "o_lora_rank");
  }

  void add_mlp(const std::string& prefix, const std::string& key, int64_t outer,
               bool routed = false, int64_t copies = 1) {
    if (!given(key)) return;
    const int64_t inner = share(key, length(key) * copies);
    const bool gated = !is(kPlainMlp);
    add(prefix + (gated ? "gate_up" : "up"), (gated ? 2 : 1) * inner, outer, key, routed);
    add(prefix + "down", outer, inner, key, routed);
  }

  // Each family has a way of its own to say that some layers have an MLP in place of experts.
  [[nodiscard]] bool has_dense_layers() {
    const Json& pattern = member(config_, "hybrid_override_pattern");
    return given("first_k_dense_replace") || given("mlp_only_layers") ||
           given("enable_moe_block") || length("decoder_sparse_step", 1) > 1 ||
           lists("mlp_layer_types", "dense") || lists("moe_layer_freq", 0) ||
           lists("layers_block_type", "mlp") || text_of(pattern).find('-') != std::string::npos;
  }

  void add_mlps() {
    if (!given("moe_intermediate_size")) {
      // Mixtral's and Llama 4's experts have the size that is the MLP's in other models.
      const bool routed = given(spelled({"num_local_experts", "num_experts", "n_routed_experts"}));
      add_mlp("", "intermediate_size", hidden_, routed);
      if (type_ == "llama4_text") add_mlp("shared_", "intermediate_size", hidden_);
    } else if (has_dense_layers()) {
      add_mlp("", "intermediate_size", hidden_);
    }
    add_mlp("dense_", "dense_intermediate_size", hidden_);
    if (length("interleave_moe_layer_step", 1) > 1)
      add_mlp("dense_", "intermediate_size_mlp", hidden_);
    const std::string latent = spelled({"moe_latent_size", "routed_expert_hidden_size"});
    add_mlp("expert_", "moe_intermediate_size", length(latent, hidden_), true);
    const std::string shared =
        spelled({"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size",
                 "shared_intermediate_size", "share_expert_dim"});
    const std::string copies = spelled({"n_shared_experts", "num_shared_experts"});
    if (given(shared)) {
      add_mlp("shared_", shared, hidden_);
    } else if (given(copies)) {
      add_mlp("shared_", "moe_intermediate_size", hidden_, false, length(copies));
    }
    if (given(latent)) {
      add("latent_in", length(latent), hidden_, latent);
      add("latent_out", hidden_, length(latent), latent);
    }
    if (!given("intermediate_size") && !given("moe_intermediate_size")) {
      source_.warn(line_of("intermediate_size"),
                   "it has no intermediate_size, so its MLPs are left out");
    }
    // A model with experts in every layer has these keys all the same.
    if (is_known()) used_.insert({"intermediate_size", "intermediate_size_mlp"});
  }

  // Mamba-2 projects the gate, x, B, C and each head's time step at once.
  void add_mamba() {
    const int64_t count = share("mamba_num_heads", length("mamba_num_heads"));
    const int64_t inner = count * length("mamba_head_dim");
    const int64_t states = share_or_copy("n_groups", length("n_groups")) * length("ssm_state_size");
    add("mamba_in", 2 * inner + 2 * states + count, hidden_, "mamba_num_heads");
    add("mamba_out", hidden_, inner, "mamba_num_heads");
  }

  // Names the parts of the model that have no rows.
  void warn_of_omissions(const Json& whole) const {
    std::set<std::string> unused;
    for (const auto& item : config_.items()) {
      if (is_set(item.value()) && !used_.contains(item.key())) unused.insert(item.key());
    }
    for (const auto& item : whole.items()) {
      const Json& value = item.value();
      if (value.is_object() && !value.empty() && &value != &config_) unused.insert(item.key());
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
    if (!left_out.empty()) {
      source_.warn(1, "the sweep leaves out {}", fmt::join(left_out, ", "));
    }
    std::erase_if(unused, std::not_fn(sizes_a_layer));
    if (!unused.empty()) {
      source_.warn(source_.line_of(*unused.begin()),
                   "no row has a shape from these keys, so any layer that they describe is "
                   "left out: {}",
                   list_of_modules({unused.begin(), unused.end()}));
    }
  }

  const Source& source_;
  std::set<std::string> used_;  // the keys that gave a row its shape
  std::string nest_;
  const Json& config_;
  std::string type_;
  int64_t hidden_;
  Schemes schemes_;
  std::set<std::tuple<int64_t, int64_t, std::string>> seen_;
};

}  // namespace

Rows read_model_config(const Source& source, const Json& whole) {
  return Model(source, whole).rows;
}

}  // namespace fp8check::tables
