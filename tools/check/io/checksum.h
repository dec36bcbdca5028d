#pragma once

#include <cstdint>
#include <string_view>

namespace fp8check {

// 64-bit FNV-1a.
constexpr uint64_t checksum(std::string_view bytes) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001B3;
  return hash;
}

}  // namespace fp8check
