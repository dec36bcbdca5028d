#include "io/manifest.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "fp8check/error.h"
#include "io/file.h"

namespace fp8check {
namespace {

constexpr const char* kName = "manifest.json";
constexpr int kVersion = 1;

}  // namespace

bool has_manifest(const std::filesystem::path& directory) {
  return std::filesystem::exists(directory / kName);
}

Manifest read_manifest(const std::filesystem::path& directory) {
  const std::string path = directory / kName;
  const Tensor file = map_file(path);
  try {
    const auto json = nlohmann::json::parse(bytes_of(file));
    if (const int version = json.at("version"); version != kVersion) {
      throw Error(fmt::format("{}: its version is {}, and this release reads {}: upgrade fp8check",
                              path, version, kVersion));
    }
    return json.at("fnv1a64").get<Manifest>();
  } catch (const nlohmann::json::exception& error) {
    throw Error(fmt::format("{} is damaged: {}", path, error.what()));
  }
}

void write_manifest(const Manifest& manifest, const std::filesystem::path& directory) {
  const nlohmann::ordered_json json{{"version", kVersion}, {"fnv1a64", manifest}};
  write_file(directory / kName, {json.dump(2), "\n"});
}

}  // namespace fp8check
