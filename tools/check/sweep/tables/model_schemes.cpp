// How a model is quantized, in the words of each tool that writes it.
#include "io/text.h"
#include "sweep/tables/readers.h"

namespace fp8check::tables {
namespace {

std::string word(const Json& object, const std::string& key, const std::string& usual = "") {
  const Json& value = member(object, key);
  return value.is_null() ? usual : lower_case(shortened(text_of(value), 40));
}

// "128x128", from a list or from such a text. Empty if there is none.
std::string block_in(const Json& object, const std::string& key) {
  const Json& block = member(object, key);
  if (!block.is_array() || block.size() != 2 || !block[0].is_number() || !block[1].is_number()) {
    return word(object, key);
  }
  return fmt::format("{}x{}", block[0].get<double>(), block[1].get<double>());
}

// The weights or the activations of a layer.
struct Format {
  std::string type;  // empty if they are not quantized
  std::string per;   // what one scale covers: "tensor", "channel", "token", or a block

  [[nodiscard]] std::string describe(const std::string& what) const {
    return type.empty() ? "16-bit " + what : fmt::format("{} {} per {}", type, what, per);
  }
};

// Activations that go with blocks of weights have a scale for each row and as many columns.
std::string activation_block(const std::string& block) {
  return "1x" + block.substr(block.find('x') + 1);
}

Scheme scheme_of(const Format& weights, const Format& inputs, bool e8m0 = false) {
  Scheme scheme{weights.describe("weights") + " with " + inputs.describe("activations"), "", {}};
  if (weights.type != inputs.type || !has({"e4m3", "int8"}, weights.type)) return scheme;
  if (has({"tensor", "channel"}, weights.per) && has({"tensor", "token"}, inputs.per)) {
    scheme.kernel = "a8w8";
    if (weights.type == "int8") scheme.keys["a_dtype"] = "int8";
    if (weights.per == "tensor") scheme.keys["b_scale_per"] = "tensor";
    if (inputs.per == "tensor") scheme.keys["a_scale_per"] = "tensor";
  } else if (weights.type == "e4m3" && inputs.per == activation_block(weights.per) &&
             has({"128x128", "1x128", "64x64", "1x64", "32x32", "1x32"}, weights.per)) {
    scheme.kernel = e8m0 && inputs.per == "1x32" ? "mxfp8" : "blockscale";
    if (scheme.kernel != "mxfp8" || weights.per != "32x32") scheme.keys["block"] = weights.per;
  }
  return scheme;
}

// Of a quant_method, or of ModelOpt's quant_algo, whose name says it all.
Scheme named_scheme(const std::string& name) {
  if (name == "fp8") return scheme_of({"e4m3", "tensor"}, {"e4m3", "tensor"});
  if (has({"fp8_per_channel_per_token", "fbgemm_fp8"}, name)) {
    return scheme_of({"e4m3", "channel"}, {"e4m3", "token"});
  }
  if (name == "w8a8_int8") return scheme_of({"int8", "channel"}, {"int8", "token"});
  if (name == "mxfp8") return scheme_of({"e4m3", "1x32"}, {"e4m3", "1x32"}, true);
  return {fmt::format("the quantization '{}'", name), "", {}};
}

Format compressed_tensors_format(const Json& stated, const std::string& usual_type) {
  if (!stated.is_object()) return {};
  std::string type = word(stated, "type", usual_type) + word(stated, "num_bits", "8");
  if (type == "float8") type = "e4m3";
  if (member(stated, "symmetric") == false) type = "asymmetric " + type;
  const std::string group = word(stated, "group_size");
  const std::string strategy = word(stated, "strategy",
                                    group.empty()   ? "tensor"
                                    : group == "-1" ? "channel"
                                                    : "group");
  return {type, strategy == "block"           ? block_in(stated, "block_structure")
                : strategy.ends_with("group") ? "1x" + group
                                              : strategy};
}

Scheme compressed_tensors_scheme(const Json& group) {
  const Json& weights = member(group, "weights");
  return scheme_of(
      compressed_tensors_format(weights, "int"),
      compressed_tensors_format(member(group, "input_activations"), word(weights, "type", "int")),
      word(weights, "scale_dtype").ends_with("uint8"));
}

Format quark_format(const Json& stated, const std::string& row) {
  if (stated.is_null()) return {};
  std::string type = word(stated, "dtype", "multi-stage");
  if (type == "fp8_e4m3") type = "e4m3";
  if (type == "int8" && member(stated, "symmetric") == false) type = "asymmetric int8";
  const Keys covered{{"per_tensor", "tensor"},
                     {"per_channel", row},
                     {"per_group", "1x" + word(stated, "group_size")},
                     {"per_block", block_in(stated, "block_size")}};
  const std::string per = word(stated, "qscheme", "stage");
  return {type, value_or(covered, per, per)};
}

Scheme quark_scheme(const Json& layer) {
  const Json& weights = member(layer, "weight");
  return scheme_of(quark_format(weights, "channel"),
                   quark_format(member(layer, "input_tensors"), "token"),
                   word(weights, "scale_format") == "e8m0");
}

Names texts_in(const Json& list) {
  Names texts;
  for (const Json& item : list) texts.push_back(text_of(item));
  return texts;
}

class SchemeReader {
 public:
  explicit SchemeReader(const Source& source) : source_(source) {}

  Schemes read(const Json& whole, const Json& model) {
    const Json stated = find_quantization(whole);
    const std::string type =
        word(model, "dtype",
             word(model, "torch_dtype", word(whole, "dtype", word(whole, "torch_dtype"))));
    if (!stated.is_null()) {
      add_all(stated);
      warn_of_exceptions(stated);
    } else if (type.starts_with("float8")) {
      add({type + " weights whose scales the config does not describe", "", {}});
    } else {
      add({"16 bits", "a16w16", type == "float16" ? Keys{{"a_dtype", "f16"}} : Keys()});
    }
    if (!has({"bfloat16", "float16"}, type)) {
      warn("torch_dtype",
           fmt::format("the model's dtype is {}, so its 16-bit values are taken to be bf16",
                       type.empty() ? "not given" : type));
    }
    for (Scheme& scheme : schemes_) {
      if (type == "float16") scheme.keys["out_dtype"] = "f16";
    }
    if (schemes_.size() > 1) warn_of_mixture();
    const std::string experts = word(
        stated, "moe_quant_algo", word(stated, "expert_dtype", word(model, "expert_dtype", "fp8")));
    if (experts == "fp8") return {schemes_, schemes_};
    return {schemes_, {{fmt::format("experts in {}", experts), "", {}}}};
  }

 private:
  void warn(const std::string& key, const std::string& what) {
    if (file_.empty()) return source_.warn(source_.line_of(key), "{}", what);
    source_.warnings.push_back(file_ + ": " + what);
  }

  // As in vLLM and SGLang, a file beside the config counts only if the config says nothing.
  Json find_quantization(const Json& whole) {
    Json stated = quantization_in(whole);
    for (const char* name : {"hf_quant_config.json", "quantize_config.json", "quant_config.json",
                             "quantization_config.json"}) {
      const auto path = std::filesystem::path(source_.file).replace_filename(name);
      std::error_code error;
      if (!stated.is_null() || !exists(symlink_status(path, error))) continue;
      if (source_.stem() != "config") {
        warn("", fmt::format("its quantization is taken from {}, which is beside it", name));
      }
      stated = parse_file(path, parse_model_json);
      file_ = path;
    }
    return member(stated, "quantization").is_object() ? stated.at("quantization") : stated;
  }

  void add(const Scheme& scheme, const Names& modules = {"all others"}) {
    constexpr size_t kMost = 16;
    const auto same = [&](const Scheme& other) { return other.name == scheme.name; };
    if (std::ranges::none_of(schemes_, same)) schemes_.push_back(scheme);
    if (schemes_.size() > kMost) source_.refuse(1, "it has over 16 kinds of quantization");
    std::ranges::copy(modules, std::back_inserter(modules_[scheme.name]));
  }

  void add_all(const Json& stated) {
    const std::string method = word(stated, "quant_method");
    if (method == "fp8") return add(fp8_scheme(stated));
    if (const Json& layers = member(stated, "quantized_layers"); !layers.empty()) {
      for (const auto& layer : layers.items()) {
        add(named_scheme(word(layer.value(), "quant_algo")), {layer.key()});
      }
    } else if (const std::string algo = word(stated, "quant_algo"); !algo.empty()) {
      add(named_scheme(algo));
    } else if (const Json& groups = member(stated, "config_groups"); !groups.empty()) {
      for (const Json& group : groups) {
        add(compressed_tensors_scheme(group), texts_in(member(group, "targets")));
      }
    } else if (const Json& all = member(stated, "global_quant_config"); !all.empty()) {
      add(quark_scheme(all));
      for (const char* key : {"layer_quant_config", "layer_type_quant_config"}) {
        for (const auto& layer : member(stated, key).items()) {
          add(quark_scheme(layer.value()), {layer.key()});
        }
      }
    } else if (!method.empty()) {
      add(named_scheme(method));
    } else {
      const std::string file = std::filesystem::path(file_).filename();
      add({"the unnamed quantization in " + (file.empty() ? "this config" : file), "", {}});
    }
  }

  Scheme fp8_scheme(const Json& stated) {
    std::string type = word(stated, "fmt", "e4m3");
    if (type.find("e4m3") != std::string::npos) type = "e4m3";
    const std::string block = block_in(stated, "weight_block_size");
    const std::string inputs = word(stated, "activation_scheme", "dynamic");
    if (inputs != "dynamic") {
      return scheme_of({type, block.empty() ? "tensor" : block},
                       {inputs == "none" ? "" : type, inputs == "static" ? "tensor" : inputs});
    }
    if (block.empty()) {
      warn("activation_scheme",
           "dynamic activation scales may be per tensor or per token, and are taken to be per "
           "tensor; --set a_scale_per=token sweeps the other");
      return scheme_of({type, "tensor"}, {type, "tensor"});
    }
    const bool e8m0 = word(stated, "scale_fmt") == "ue8m0";
    Scheme scheme = scheme_of({type, block}, {type, activation_block(block)}, e8m0);
    if (e8m0 && scheme.kernel == "blockscale") {
      warn("scale_fmt",
           "the model's scales are powers of two, but its rows leave the scales' type to the "
           "kernel, which is f32 by default; --set scale_dtype=e8m0 sweeps powers of two");
    }
    return scheme;
  }

  void warn_of_exceptions(const Json& stated) {
    for (const char* key :
         {"ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude"}) {
      Names modules = texts_in(member(stated, key));
      std::erase_if(modules, never_swept);
      if (modules.empty()) continue;
      warn(key, fmt::format("'{}' exempts modules from the quantization, but their shapes have "
                            "the same rows as the others, and no 16-bit ones: {}",
                            key, list_of_modules(modules)));
    }
    if (schemes_.size() == 1) {
      const Names& targets = modules_.begin()->second;
      if (!targets.empty() && !has(targets, "Linear") && !has(targets, "all others")) {
        warn("targets", "every shape has the rows of a quantization that is only for " +
                            list_of_modules(targets));
      }
    }
    if (word(member(stated, "sparsity_config"), "format", "dense") != "dense") {
      warn("sparsity_config", "the weights are stored sparse, but the rows are dense GEMMs");
    }
  }

  // Norms, biases, embeddings, the output head and the router.
  static bool never_swept(const std::string& module) {
    const std::string last =
        split(module.substr(0, module.find_last_not_of("*$.") + 1), ".").back();
    return has({"gate", "router", "head"}, last) ||
           std::ranges::any_of(
               Names{"norm", "bias", "embed", "lm_head"},
               [&](const std::string& part) { return last.find(part) != last.npos; });
  }

  void warn_of_mixture() {
    Names parts;
    for (const Scheme& scheme : schemes_) {
      parts.push_back(
          fmt::format("{} for {}", scheme.name, list_of_modules(modules_[scheme.name])));
    }
    warn("quantization_config",
         fmt::format("the model mixes quantizations, and every shape has rows for each: {}",
                     fmt::join(parts, "; ")));
  }

  const Source& source_;
  std::string file_;  // that states the quantization, if the config does not
  std::vector<Scheme> schemes_;
  std::map<std::string, Names> modules_;  // by the name of their scheme
};

}  // namespace

Schemes read_schemes(const Source& source, const Json& whole, const Json& language_model) {
  return SchemeReader(source).read(whole, language_model);
}

}  // namespace fp8check::tables
