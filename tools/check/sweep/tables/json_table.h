// The readers of JSON files.
#pragma once

#include <nlohmann/json.hpp>

#include "sweep/tables/source.h"

namespace fp8check::tables {

// A member of the file's outermost object. Two may have the same key.
struct Entry {
  std::string key;
  int64_t line;
  nlohmann::json value;
};

Table read_triton_configs(const Source& source, const std::vector<Entry>& entries);
Table read_vllm_configs(const Source& source, const std::vector<Entry>& entries);
Table read_model_config(const Source& source, const nlohmann::json& config);

// A string without its quotes, or any other value as JSON.
std::string text_of(const nlohmann::json& value);

}  // namespace fp8check::tables
