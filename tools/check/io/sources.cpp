#include "io/sources.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "io/file.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

bool is_readable_file(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && access(path.c_str(), R_OK) == 0;
}

bool is_own_library(const fs::path& library, const fs::path& folder) {
  if (library.filename().string().find(".so") == std::string::npos) return false;
  std::error_code ignored;
  if (fs::exists(library.parent_path() / "../conda-meta", ignored)) return false;
  const fs::path within = library.lexically_relative(folder);
  return !within.empty() && std::ranges::none_of(within, [](const fs::path& part) {
    return part.string().starts_with('.') || part == "site-packages" || part == "usr";
  });
}

}  // namespace

void add_source(SourceFiles& sources, const std::string& name, const fs::path& path) {
  if (sources.contains(name) || !is_readable_file(path)) return;
  sources[name] = {fs::absolute(path).lexically_normal(), checksum_of(path)};
}

void add_input(SourceFiles& sources, const fs::path& path, bool is_table) {
  const std::string whole = fs::absolute(path).lexically_normal();
  sources[whole] = {whole, is_table ? checksum_of(path) : ""};
}

bool is_input(const std::string& name) { return name.starts_with('/'); }

void add_loaded_libraries(SourceFiles& sources, const fs::path& kernel_file) {
  std::error_code ignored;
  const fs::path beside = fs::weakly_canonical(kernel_file, ignored).parent_path();
  const fs::path here = fs::current_path(ignored);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const fs::path library = line.substr(std::min(line.find('/'), line.size()));
    if (is_own_library(library, beside) || is_own_library(library, here)) {
      add_source(sources, library.filename(), library);
    }
  }
}

bool has_changed(const SourceFile& source) {
  return !source.checksum.empty() && is_readable_file(source.path) &&
         checksum_of(fs::path(source.path)) != source.checksum;
}

}  // namespace fp8check
