// Casts between floating-point formats, as an arch's convert instruction makes them.
#pragma once

#include "quant/quantize.h"
#include "units/arch.h"

namespace fp8check {

// For a format that the arch has no instruction for, a plain cast in software.
Converter converter_of(const Arch& arch, Dtype to);

struct Conversion {
  Converter converter;
  Dtype from, to;
  bool saturate;

  // e4m3fn weights become e4m3fnuz by keeping their bytes, which halves them: scales must double.
  [[nodiscard]] bool keeps_bytes() const { return from == Dtype::e4m3fn && to == Dtype::e4m3fnuz; }

  [[nodiscard]] uint32_t code(uint64_t input) const;
  [[nodiscard]] uint32_t code_of_value(double x) const;  // unless it keeps the bytes
  [[nodiscard]] LegalCodes legal_codes(uint64_t input) const;
};

}  // namespace fp8check
