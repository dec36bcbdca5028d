#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "fp8check/case.h"

namespace fp8check {

struct Safetensors {
  Keys metadata;
  std::map<std::string, Tensor> tensors;
  Keys foreign;  // the tensors whose types we lack, such as BOOL, with those types
};

enum class Alignment : uint8_t { natural, any };

// The tensors are views of `file`, but for those that must be copied to be aligned. Throws Error.
Safetensors parse_safetensors(const Tensor& file, int64_t most_header_bytes,
                              Alignment alignment = Alignment::natural);

// The same contents always give the same bytes. The tensors are contiguous.
void write_safetensors(const Safetensors& contents, const std::filesystem::path& path);

}  // namespace fp8check
