// A model's files: which of them hold its weights, and what its JSON files, as Python writes them,
// say about those. Each function throws Error.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>
#include <vector>

#include "io/file.h"
#include "numerics/names.h"

namespace fp8check {

struct ModelFiles {
  std::vector<std::filesystem::path> shards;
  bool whole;                 // false for a file that may be one shard of several
  std::vector<Shape> blocks;  // as blocks_in_config() gives them
};

// From a safetensors file, a model's folder, its index or config, or a Hugging Face cache.
ModelFiles find_model_files(const std::filesystem::path& path);

// The files that a model.safetensors.index.json names, each once.
Names shards_in_index(std::string_view json);

// The rows and columns under one scale, for each scheme in a config.json that has blocks or groups.
std::vector<Shape> blocks_in_config(std::string_view json);

// Modules or tensors as a short list for a message, with N for each layer's or expert's number.
std::string list_of_modules(const Names& modules);

// The text with quotes around Python's NaN, Infinity and -Infinity, which are not JSON. It is
// refused if it is nested more deeply than any model's file or table.
std::string strict_json(std::string_view text);

// The text must be an object.
nlohmann::json parse_model_json(std::string_view text);

// Null if there is none.
const nlohmann::json& member(const nlohmann::json& object, const std::string& key);

// The key under which a multimodal model's config has its language model. Empty if there is none.
std::string language_model_key(const nlohmann::json& config);

// What a config.json says of its quantization. Null if it says nothing.
const nlohmann::json& quantization_in(const nlohmann::json& config);

}  // namespace fp8check
