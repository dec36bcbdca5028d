#pragma once

#include <filesystem>

namespace fp8check::testing {

std::filesystem::path source_dir();

// Where the command, the back ends and the example plug-in are.
std::filesystem::path build_dir();

// Third-party vectors and tables, which are not part of the project: $FP8CHECK_TEST_DATA, or else
// ../shared/data beside the checkout. Tests that need them skip when the folder is missing.
std::filesystem::path outside_data_dir();

// A new empty folder that is removed with the object.
class TempDir {
 public:
  TempDir();
  ~TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace fp8check::testing
