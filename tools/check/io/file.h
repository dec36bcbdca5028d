// Whole files. Each function throws an Error that names the file and the cause.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "fp8check/error.h"
#include "fp8check/tensor.h"

namespace fp8check {

// The file's bytes as a uint8 tensor, read from disk only when they are used.
Tensor map_file(const std::filesystem::path& path);

// What `read` returns, or nothing if it throws Error, as for a damaged file or another format.
template <class Read>
auto read_as(const Read& read) -> std::optional<decltype(read())> {
  try {
    return read();
  } catch (const Error&) {
    return std::nullopt;
  }
}

// What `read` returns. The message of any Error that it throws starts with `name`.
template <class Read>
auto naming_errors(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const Error& error) {
    throw Error(name + ": " + error.what());
  }
}

// The bytes of a contiguous tensor.
std::string_view bytes_of(const Tensor& tensor);

// What `parse` makes of the file's text. Any Error names the file.
template <class Parse>
auto parse_file(const std::filesystem::path& path, const Parse& parse) {
  const Tensor file = map_file(path);
  return naming_errors(path, [&] { return parse(bytes_of(file)); });
}

// In hex: of a contiguous tensor's bytes, and of a file's.
std::string checksum_of(const Tensor& tensor);
std::string checksum_of(const std::filesystem::path& path);

// Replaces the file by these pieces, or leaves it as it was.
void write_file(const std::filesystem::path& path, const std::vector<std::string_view>& pieces);

// Adds to the file, or leaves it as it was.
void append_to_file(const std::filesystem::path& path, std::string_view text);

// Whether writing there replaces nothing: a pipe, a device, or a name for an open descriptor.
bool is_stream(const std::filesystem::path& path);

// Whether writing there would replace something.
bool has_contents(const std::filesystem::path& path);

// Throws for a file that a command must not replace. `why` completes "..., since".
[[noreturn]] void refuse_to_write(const std::filesystem::path& path, std::string_view why);

// Throws unless the path is that of a file in a folder that exists, and is none of the inputs.
void check_writable(const std::filesystem::path& path, const std::vector<std::string>& inputs);

// False on a failure, with errno set.
bool write_all(int descriptor, std::string_view text);

// Whether a name from a file leads to something below the folder that it is taken from.
bool stays_within(const std::filesystem::path& name);

enum class Subfolders : uint8_t { skip, search };

// The path itself if it is no folder, and otherwise the folder's safetensors files, sorted.
std::vector<std::filesystem::path> safetensors_in(const std::filesystem::path& path,
                                                  Subfolders subfolders = Subfolders::skip);

}  // namespace fp8check
