#include "core/limits.h"

#include <fmt/format.h>

#include "core/contract.h"
#include "io/text.h"

namespace fp8check {
namespace {

// A square GEMM or attention stays within these up to lengths of over 100,000.
constexpr double kFreeOutputBytes = 1 << 26;
constexpr double kOutputBytesPerByte = 1 << 10;
constexpr double kFreeWork = 1e9;
constexpr double kWorkPerByte = 1 << 17;
constexpr double kMostSpanOfEmpty = 1 << 20;

// The elements of a shape, with each empty dimension counted as 1: they still cost loops.
double span_of(const Shape& shape) {
  double span = 1;
  for (const int64_t length : shape) span *= static_cast<double>(std::max<int64_t>(length, 1));
  return span;
}

// Why the case is too large; empty if it is not.
std::string excess(const Case& partial, double bytes) {
  try {
    const Case complete = with_complete_contract(partial);
    const Operation& operation = find_operation(complete.kernel);
    double output = 0;
    for (const auto& entry : operation.outputs(complete)) {
      output += span_of(entry.second.shape) * size_of(entry.second.dtype);
    }
    if (const double most = kFreeOutputBytes + kOutputBytesPerByte * bytes; output > most) {
      return fmt::format("outputs of {:.3g} bytes; the limit for it is {:.3g}", output, most);
    }
    const auto work = static_cast<double>(operation.multiply_adds(complete));
    if (const double most = kFreeWork + kWorkPerByte * bytes; work > most) {
      return fmt::format("{:.3g} multiply-adds; the limit for it is {:.3g}", work, most);
    }
    return "";
  } catch (const Error&) {
    return "";
  }
}

}  // namespace

void check_limits(const Case& loaded) {
  double bytes = 0;
  for (const auto& [name, tensor] : loaded.tensors) {
    bytes += static_cast<double>(tensor.size() * size_of(tensor.dtype()));
    if (tensor.size() == 0 && span_of(tensor.shape()) > kMostSpanOfEmpty) {
      throw Error(
          fmt::format("tensor '{}' is empty, but has the absurd shape {}; the limit is 2^20",
                      shortened(name, 80), to_string(tensor.shape())));
    }
  }
  // Outputs are judged, or thrown away and computed again. A subject may supply the arch.
  Case judged = loaded;
  if (judged.arch.empty()) judged.arch = "sm_90";
  Case inputs = judged;
  std::erase_if(inputs.tensors, [](const auto& entry) { return is_output(entry.first); });
  for (const Case* form : {&judged, &inputs}) {
    if (const std::string wanted = excess(*form, bytes); !wanted.empty()) {
      throw Error(fmt::format("its tensors have {} bytes, but ask for {}", bytes, wanted));
    }
  }
}

}  // namespace fp8check
