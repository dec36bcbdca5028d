#include "io/manifest.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "io/file.h"
#include "io/text.h"

namespace fp8check {
namespace {

constexpr int kManifestVersion = 1;

}  // namespace

bool has_manifest(const std::filesystem::path& directory) {
  return std::filesystem::exists(directory / kManifestName);
}

Manifest read_manifest(const std::filesystem::path& directory) {
  const std::string path = directory / kManifestName;
  return parse_manifest(bytes_of(map_file(path)), path);
}

Manifest parse_manifest(std::string_view text, const std::string& path) {
  try {
    const auto json = nlohmann::json::parse(text);
    if (const auto& version = json.at("version"); version != kManifestVersion) {
      if (!version.is_number()) throw Error(path + " is damaged: its version is no number");
      throw Error(fmt::format("{}: its version is {}, and this release reads {}: upgrade fp8check",
                              path, version.dump(), kManifestVersion));
    }
    auto manifest = json.at("fnv1a64").get<Manifest>();
    for (const auto& entry : manifest) {
      if (!stays_within(entry.first)) {
        throw Error(fmt::format("{} is damaged: '{}' is no file of the set", path,
                                shortened(entry.first, 80)));
      }
    }
    return manifest;
  } catch (const nlohmann::json::exception& error) {
    throw Error(fmt::format("{} is damaged: {}", path, error.what()));
  }
}

void write_manifest(const Manifest& manifest, const std::filesystem::path& directory) {
  const nlohmann::ordered_json json{{"version", kManifestVersion}, {"fnv1a64", manifest}};
  write_file(directory / kManifestName, {json.dump(2), "\n"});
}

}  // namespace fp8check
