#include <fmt/format.h>

#include "fp8check/case.h"
#include "io/file.h"
#include "io/safetensors.h"

namespace fp8check {
namespace {

constexpr int64_t kMostHeaderBytes = 1 << 20;
constexpr const char* kVersionKey = "case_version";
constexpr std::string_view kVersion = "1";  // also of a file that gives none

// Any other name is a contract key, so that a misspelt key is never ignored.
bool is_note(const std::string& key) {
  return key == "source" || key == "device" || key == "seed" || key == "format" ||
         key.starts_with("note");
}

Case to_case(Safetensors contents, const Keys& settings) {
  for (const auto& [key, value] : settings) contents.metadata[key] = value;
  Case loaded;
  for (const auto& [key, value] : contents.metadata) {
    if (key == "kernel") {
      loaded.kernel = value;
    } else if (key == "arch") {
      loaded.arch = value;
    } else if (key != kVersionKey) {
      (is_note(key) ? loaded.notes : loaded.keys)[key] = value;
    } else if (value != kVersion) {
      throw Error(fmt::format("its {} is '{:.20}', and this release reads {}: upgrade fp8check",
                              kVersionKey, value, kVersion));
    }
  }
  if (!contents.foreign.empty()) {
    const auto& [name, type] = *contents.foreign.begin();
    throw Error(fmt::format("tensor '{:.80}' is {:.20}, which no kernel takes", name, type));
  }
  loaded.tensors = std::move(contents.tensors);
  return loaded;
}

}  // namespace

Case load_case(const std::filesystem::path& path, const Keys& settings) {
  const Tensor file = map_file(path);
  try {
    Case loaded = to_case(parse_safetensors(file, kMostHeaderBytes), settings);
    loaded.name = path.stem();
    return loaded;
  } catch (const Error& error) {
    throw Error(fmt::format("{}: {}", path.string(), error.what()));
  }
}

void save_case(const Case& saved, const std::filesystem::path& path) {
  Safetensors contents{saved.keys, {}, {}};
  for (const auto& [key, text] : saved.notes) {
    contents.metadata[is_note(key) ? key : fmt::format("note_{}", key)] = text;
  }
  contents.metadata["kernel"] = saved.kernel;
  contents.metadata["arch"] = saved.arch;
  contents.metadata[kVersionKey] = kVersion;
  for (const auto& [name, tensor] : saved.tensors) contents.tensors[name] = tensor.contiguous();
  write_safetensors(contents, path);
}

}  // namespace fp8check
