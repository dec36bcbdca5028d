// What the module's sources share: passing arrays, and working without the GIL.
#pragma once

// Every source must see the same conversions, so all are included here.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "fast/parallel.h"
#include "fp8check/error.h"
#include "fp8check/tensor.h"

namespace fp8check::python {

// A dtype, a shape and contiguous elements, which are shared and never copied.
using GivenBytes =
    nanobind::ndarray<const uint8_t, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;
using OwnBytes = nanobind::ndarray<nanobind::numpy, uint8_t, nanobind::ndim<1>>;
using GivenArray = std::tuple<std::string, Shape, GivenBytes>;
using OwnArray = std::tuple<std::string, Shape, OwnBytes>;

inline Tensor tensor_of(const GivenArray& array) {
  const auto& [dtype, shape, bytes] = array;
  // Nothing writes to a given tensor: outputs that are filled in are new ones.
  auto* data = reinterpret_cast<std::byte*>(const_cast<uint8_t*>(bytes.data()));
  Tensor tensor(parse_dtype(dtype), shape, {std::make_shared<GivenBytes>(bytes), data});
  if (bytes.size() != static_cast<size_t>(tensor.size() * size_of(tensor.dtype()))) {
    throw Error("the bytes of a tensor do not match its shape");
  }
  return tensor;
}

// It needs the GIL.
inline OwnArray array_of(const Tensor& tensor) {
  auto* kept = new Tensor(tensor);
  const nanobind::capsule owner(kept, [](void* old) noexcept { delete static_cast<Tensor*>(old); });
  const auto size = static_cast<size_t>(tensor.size() * size_of(tensor.dtype()));
  return {std::string(name_of(tensor.dtype())), tensor.shape(),
          OwnBytes(kept->data(), {size}, owner)};
}

inline void check_signals() {
  const nanobind::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
}

// Releases the GIL, and takes it back now and then to let Ctrl-C through.
class Unlocked {
  using Clock = std::chrono::steady_clock;

  void poll() {
    if (Clock::now() - polled_ < std::chrono::milliseconds(100)) return;
    check_signals();
    polled_ = Clock::now();
  }

  Clock::time_point polled_ = Clock::now();
  nanobind::gil_scoped_release released_;
  fast::Polling polling_{[this] { poll(); }};
};

// Adds the functions of fp8check/numerics.h.
void bind_numerics(nanobind::module_& core);

}  // namespace fp8check::python
