// Which files hold a model's weights, and what the others say about them. Each function throws
// Error.
#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "fp8check/error.h"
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

// Parses the file's bytes, and adds its name to any Error.
template <class Parse>
auto parse_model_file(const std::filesystem::path& path, const Parse& parse) {
  const Tensor file = map_file(path);
  try {
    if constexpr (std::is_invocable_v<Parse, std::string_view>) {
      return parse(bytes_of(file));
    } else {
      return parse(file);
    }
  } catch (const Error& error) {
    throw Error(path.string() + ": " + error.what());
  }
}

}  // namespace fp8check
