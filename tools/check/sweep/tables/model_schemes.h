// How a model's linear layers are quantized, as the operations that judge them.
#pragma once

#include "sweep/tables/json_table.h"

namespace fp8check::tables {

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
