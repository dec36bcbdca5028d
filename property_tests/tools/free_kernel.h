// A GEMM kernel with more freedoms than a Schedule has, some of them illegal.
#pragma once

#include <functional>

#include "fp8check/check.h"
#include "unit.h"

namespace fp8check::testing {

struct FreeKernel {
  Unit unit;
  bool uneven = false;  // runs and slices
  enum class Order : uint8_t { ascending, reversed, shuffled } order = Order::ascending;
  Dtype partials = Dtype::f32;  // each slice is rounded to this, and so is each sum of slices
  bool f64 = false;
  Rounding rounding = Rounding::nearest_even;
  bool bias_first = false;
  int64_t run_length = 128;          // if the scales allow it
  Dtype rounded_first = Dtype::f32;  // the sum passes through this on its way to the output

  [[nodiscard]] Case run(Case made) const;
};

// The verdict on the first of a request's cases that a kernel fails; not run if it fails none.
Verdict first_failure(const Request& request, const std::function<Case(const Case&)>& kernel);

// The same for a kernel that is right, but for how it reads each element of one input.
Verdict misreading(const Request& request, const std::string& name,
                   const std::function<double(const Tensor&, int64_t)>& read);

}  // namespace fp8check::testing
