#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "fp8check/case.h"

namespace fp8check {

struct Safetensors {
  Keys metadata;
  std::map<std::string, Tensor> tensors;
  Keys foreign;  // the tensors whose types we lack, such as F64, with those types
};

// The tensors are views of `file`. Throws Error.
Safetensors parse_safetensors(const Tensor& file, int64_t most_header_bytes);

// The same contents always give the same bytes. The tensors are contiguous.
void write_safetensors(const Safetensors& contents, const std::filesystem::path& path);

}  // namespace fp8check
