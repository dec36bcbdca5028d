// Reading and writing case files.
#include <fmt/format.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "core/plan.h"
#include "io/file.h"
#include "io/safetensors.h"

namespace fp8check {
namespace {

constexpr int64_t kMostHeaderBytes = 1 << 20;
constexpr const char* kVersionKey = "case_version";
constexpr std::string_view kVersion = "1";  // also of a file that gives none

// These hold members of Case. Their names start with "note" so that every release opens the file.
constexpr const char* kOptionalKey = "note_optional";
constexpr const char* kFarStridesKey = "note_thorough";
constexpr const char* kFarBlockKey = "note_far_block";
constexpr const char* kGeneratedKey = "note_gen";

std::string write_generated(const Generated& generated, const std::string& probe) {
  return nlohmann::json{{"set", generated.set},
                        {"count", generated.count},
                        {"name", generated.name},
                        {"probe", probe},
                        {"level", name_of(generated.level)},
                        {"supports", generated.supports},
                        {"checksums", generated.checksums},
                        {"chosen_cases", generated.chosen_cases},
                        {"left_out", generated.left_out}}
      .dump();
}

void read_generated(const std::string& text, Case& loaded) {
  try {
    const auto json = nlohmann::json::parse(text);
    const auto string = [&](const char* key) { return json.at(key).get<std::string>(); };
    loaded.probe = string("probe");
    loaded.generated = {string("set"),
                        json.at("count").get<int64_t>(),
                        string("name"),
                        parse_level(string("level")),
                        json.at("supports").get<Keys>(),
                        json.at("checksums").get<Keys>(),
                        json.at("chosen_cases").get<bool>(),
                        json.value("left_out", int64_t{0})};
  } catch (const nlohmann::json::exception&) {
    throw Error(fmt::format("its metadata '{}' is not as `fp8check gen` wrote it", kGeneratedKey));
  }
}

int64_t read_far_block(const std::string& text) {
  uint32_t block = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), block);
  if (error == std::errc() && end == text.data() + text.size()) return block;
  throw Error(fmt::format("its metadata '{}' is not the number of a block", kFarBlockKey));
}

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
    } else if (key == kOptionalKey) {
      loaded.optional = value;
    } else if (key == kFarStridesKey) {
      loaded.effort.far_strides = true;
    } else if (key == kFarBlockKey) {
      loaded.effort.far_block = read_far_block(value);
    } else if (key == kGeneratedKey) {
      read_generated(value, loaded);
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
  Case loaded = naming_errors(
      path, [&] { return to_case(parse_safetensors(file, kMostHeaderBytes), settings); });
  loaded.name = path.stem();
  return loaded;
}

void save_case(const Case& saved, const std::filesystem::path& path) {
  Safetensors contents{saved.keys, {}, {}};
  for (const auto& [key, text] : saved.notes) {
    contents.metadata[is_note(key) ? key : fmt::format("note_{}", key)] = text;
  }
  if (!saved.optional.empty()) contents.metadata[kOptionalKey] = saved.optional;
  if (saved.effort.far_strides) contents.metadata[kFarStridesKey] = "true";
  if (saved.effort.far_block > 0) {
    contents.metadata[kFarBlockKey] = std::to_string(saved.effort.far_block);
  }
  if (saved.generated) {
    contents.metadata[kGeneratedKey] = write_generated(*saved.generated, saved.probe);
  }
  contents.metadata["kernel"] = saved.kernel;
  contents.metadata["arch"] = saved.arch;
  contents.metadata[kVersionKey] = kVersion;
  for (const auto& [name, tensor] : saved.tensors) contents.tensors[name] = tensor.contiguous();
  write_safetensors(contents, path);
}

}  // namespace fp8check
