// A golden set's manifest.json. Each function throws an Error that names the file and the cause.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace fp8check {

// The checksum of each file, by its path within the set.
using Manifest = std::map<std::string, std::string>;

bool has_manifest(const std::filesystem::path& directory);
Manifest read_manifest(const std::filesystem::path& directory);
void write_manifest(const Manifest& manifest, const std::filesystem::path& directory);

}  // namespace fp8check
