// The readers of JSON files.
#pragma once

#include <nlohmann/json.hpp>
#include <set>

#include "sweep/tables/source.h"

namespace fp8check::tables {

// A member of the file's outermost object. Two may have the same key.
struct JsonMember {
  std::string key;
  int64_t line;
  nlohmann::json value;
};

TuningTable read_triton_configs(const Source& source, const std::vector<JsonMember>& entries);
TuningTable read_vllm_configs(const Source& source, const std::vector<JsonMember>& entries);
TuningTable read_model_config(const Source& source, const nlohmann::json& config);

// A string without its quotes, or any other value as JSON.
std::string text_of(const nlohmann::json& value);

// Warnings that name the parts of a model that a sweep has no rows for. `used` has the keys of the
// language model that gave a row its shape.
Names omissions_of(const Source& source, const nlohmann::json& whole,
                   const nlohmann::json& language_model, const std::set<std::string>& used);

// How a model's linear layers are quantized, as the operation that judges them.
struct Scheme {
  std::string name;    // such as "e4m3 weights per channel with e4m3 activations per token"
  std::string kernel;  // empty if no operation fits
  Keys keys;
};

struct Schemes {
  std::vector<Scheme> layers;   // more than one in a model of mixed precision
  std::vector<Scheme> experts;  // of the routed ones
};

// From a config.json and the files beside it. What is guessed or not followed goes into `warnings`.
Schemes read_schemes(const Source& source, const nlohmann::json& whole,
                     const nlohmann::json& language_model, Names& warnings);

}  // namespace fp8check::tables
