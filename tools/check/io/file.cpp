#include "io/file.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>

#include "io/checksum.h"

namespace fp8check {
namespace {

namespace fs = std::filesystem;

using File = std::unique_ptr<FILE, int (*)(FILE*)>;

Error failure(std::string_view verb, const fs::path& path) {
  return Error{fmt::format("cannot {} {}: {}", verb, path.string(), std::strerror(errno))};
}

bool write_pieces(const File& file, const std::vector<std::string_view>& pieces) {
  return file && std::ranges::all_of(pieces, [&](std::string_view piece) {
           return write_all(fileno(file.get()), piece);
         });
}

}  // namespace

Tensor map_file(const fs::path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0) throw failure("read", path);
  if (!S_ISREG(status.st_mode)) throw Error("cannot read " + path.string() + ": not a plain file");
  const File file(std::fopen(path.c_str(), "rbe"), std::fclose);
  if (!file) throw failure("read", path);
  const int64_t size = status.st_size;
  if (size == 0) return {Dtype::uint8, {0}};
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                      fileno(file.get()), 0);
  if (memory == MAP_FAILED) throw failure("read", path);
  return {Dtype::uint8, {size}, {static_cast<std::byte*>(memory), [size](std::byte* data) {
                                   munmap(data, size);
                                 }}};
}

std::string_view bytes_of(const Tensor& tensor) {
  return {reinterpret_cast<const char*>(tensor.data()),
          static_cast<size_t>(tensor.size() * size_of(tensor.dtype()))};
}

std::string checksum_of(const Tensor& tensor) {
  return fmt::format("{:016x}", checksum(bytes_of(tensor)));
}

std::string checksum_of(const fs::path& path) { return checksum_of(map_file(path)); }

[[noreturn]] void refuse_to_write(const fs::path& path, std::string_view why) {
  throw Error(fmt::format("will not write to {}, since {}: name another place, or move it away",
                          path.string(), why));
}

bool has_contents(const fs::path& path) {
  std::error_code ignored;
  return !is_stream(path) && fs::is_regular_file(path, ignored) && !fs::is_empty(path, ignored);
}

void check_writable(const fs::path& path, const std::vector<std::string>& inputs) {
  const fs::path folder = path.parent_path();
  if (!folder.empty() && !fs::is_directory(folder)) {
    throw Error(
        fmt::format("cannot write {}: there is no folder {}", path.string(), folder.string()));
  }
  if (fs::is_directory(path)) {
    throw Error(fmt::format("cannot write {}: it is a folder", path.string()));
  }
  for (const std::string& input : inputs) {
    std::error_code ignored;
    if (fs::equivalent(path, input, ignored))
      refuse_to_write(path, "it is an input of this command");
  }
}

bool write_all(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written < 0 && errno != EINTR) return false;
    text.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

bool is_stream(const fs::path& path) {
  std::error_code error;
  return (fs::exists(path, error) && !fs::is_regular_file(path, error)) ||
         path.native().starts_with("/dev/std") || path.native().starts_with("/dev/fd/");
}

void append_to_file(const fs::path& path, std::string_view text) {
  const File file(std::fopen(path.c_str(), "abe"), std::fclose);
  if (!file) throw failure("write", path);
  const off_t end = lseek(fileno(file.get()), 0, SEEK_END);
  if (write_pieces(file, {text})) return;
  const int cause = errno;
  [[maybe_unused]] const int undone = ftruncate(fileno(file.get()), end);
  errno = cause;
  throw failure("write", path);
}

void write_file(const fs::path& path, const std::vector<std::string_view>& pieces) {
  if (is_stream(path)) {
    const File file(std::fopen(path.c_str(), "abe"), std::fclose);
    if (!write_pieces(file, pieces)) throw failure("write", path);
    return;
  }
  std::error_code error;
  const fs::path resolved = fs::canonical(path, error);
  const fs::path& target = error ? path : resolved;
  const std::string temporary = fmt::format("{}.{}.tmp", target.string(), getpid());
  const File file(std::fopen(temporary.c_str(), "wbe"), std::fclose);
  if (!write_pieces(file, pieces) || fsync(fileno(file.get())) != 0 ||
      std::rename(temporary.c_str(), target.c_str()) != 0) {
    const int cause = errno;
    fs::remove(temporary, error);
    errno = cause;
    throw failure("write", path);
  }
}

bool stays_within(const fs::path& name) {
  return name.has_filename() && name.is_relative() &&
         std::count(name.begin(), name.end(), "..") == 0;
}

std::vector<fs::path> safetensors_in(const fs::path& path, Subfolders subfolders) {
  std::error_code error;
  if (!fs::is_directory(path, error)) return {path};
  std::vector<fs::path> files;
  for (const auto& entry : fs::directory_iterator(path, error)) {
    if (entry.path().filename().string().starts_with('.')) continue;
    if (entry.path().extension() == ".safetensors") {
      files.push_back(entry.path());
    } else if (subfolders == Subfolders::search && fs::is_directory(entry.symlink_status())) {
      std::ranges::copy(safetensors_in(entry, subfolders), std::back_inserter(files));
    }
  }
  if (error) throw Error(fmt::format("cannot read {}: {}", path.string(), error.message()));
  std::sort(files.begin(), files.end());
  return files;
}

}  // namespace fp8check
