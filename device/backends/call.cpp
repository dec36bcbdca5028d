#include "kernels/call.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>

namespace fp8check::device {
namespace {

// In the order of Format.
constexpr std::array<std::string_view, 12> kFormatNames{"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz",
                                                        "e8m0",   "int8", "uint8",    "f16",
                                                        "bf16",   "f32",  "int32",    "int64"};

}  // namespace

void unsupported(const std::string& reason) { throw Refusal(FP8CHECK_UNSUPPORTED, reason); }

void require(bool condition, const std::string& what) {
  if (!condition) throw Refusal(FP8CHECK_FAILED, "the call needs " + what);
}

fp8check_status report_exception(char* message) {
  const auto report = [&](fp8check_status status, const char* text) {
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "%s", text);
    return status;
  };
  try {
    throw;
  } catch (const Refusal& refusal) {
    return report(refusal.status, refusal.what());
  } catch (const std::bad_alloc&) {
    return report(FP8CHECK_UNAVAILABLE, "out of host memory");
  } catch (const std::exception& error) {
    return report(FP8CHECK_FAILED, error.what());
  }
}

std::string_view name_of(Format format) { return kFormatNames[static_cast<size_t>(format)]; }

Format format_named(std::string_view name) {
  const auto* found = std::find(kFormatNames.begin(), kFormatNames.end(), name);
  if (found == kFormatNames.end()) unsupported("no format is named " + std::string(name));
  return static_cast<Format>(found - kFormatNames.begin());
}

const fp8check_tensor* Call::find(std::string_view tensor) const {
  for (size_t i = 0; i < call_.tensor_count; ++i) {
    if (call_.tensors[i].name == tensor) return &call_.tensors[i];
  }
  return nullptr;
}

Batch Call::batch(std::string_view tensor) const {
  require(has(tensor), "the tensor " + std::string(tensor));
  const fp8check_tensor& given = *find(tensor);
  const auto rank = static_cast<int>(given.rank);
  if (rank > Batch::kMostLeading + 2) unsupported(std::string(tensor) + " has too many dimensions");
  const auto size = [&](int back) { return rank < back ? 1 : given.shape[rank - back]; };
  const auto stride = [&](int back) { return rank < back ? 0 : given.strides[rank - back]; };
  Batch batch{};
  batch.first = {static_cast<uint8_t*>(given.data),
                 format_named(given.dtype),
                 size(2),
                 size(1),
                 stride(2),
                 stride(1)};
  batch.count = 1;
  batch.leading = std::max(rank - 2, 0);
  for (int i = 0; i < batch.leading; ++i) {
    batch.count *= batch.shape[i] = given.shape[i];
    batch.strides[i] = given.strides[i];
  }
  return batch;
}

Matrix Call::matrix(std::string_view tensor) const {
  const Batch all = batch(tensor);
  require(all.count == 1, std::string(tensor) + " to be one matrix");
  return all.first;
}

Matrix Call::floats(std::string_view tensor) const {
  const Matrix found = matrix(tensor);
  if (!is_wide_float(found.format)) {
    unsupported(std::string(tensor) + " is " + std::string(name_of(found.format)) +
                ", not f32, bf16 or f16");
  }
  return found;
}

bool Call::has_key(std::string_view name) const {
  return std::any_of(call_.keys, call_.keys + call_.key_count,
                     [&](const fp8check_setting& setting) { return setting.key == name; });
}

std::string Call::key(std::string_view name) const {
  for (size_t i = 0; i < call_.key_count; ++i) {
    if (call_.keys[i].key == name) return call_.keys[i].value;
  }
  throw Refusal(FP8CHECK_FAILED, "the call needs the key " + std::string(name));
}

int Call::choice(std::string_view name, std::initializer_list<std::string_view> supported) const {
  const std::string value = key(name);
  const auto* found = std::find(supported.begin(), supported.end(), value);
  if (found == supported.end()) unsupported("this kernel lacks " + std::string(name) + "=" + value);
  return static_cast<int>(found - supported.begin());
}

}  // namespace fp8check::device
