#include "support/paths.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace fp8check::testing {

std::filesystem::path source_dir() { return FP8CHECK_SOURCE_DIR; }

std::filesystem::path build_dir() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path();
}

std::filesystem::path outside_data_dir() {
  const char* chosen = std::getenv("FP8CHECK_TEST_DATA");
  return chosen != nullptr ? chosen : source_dir().parent_path() / "shared" / "data";
}

TempDir::TempDir() {
  std::string pattern = std::filesystem::temp_directory_path() / "fp8check-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot create " + pattern);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace fp8check::testing
