// What the outputs of two calls of a kernel say when they are compared.
#pragma once

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

bool same_outputs(const Case& first, const Case& second);

// With the same bytes in the padding of its outputs after every run.
Case without_padding(Case judged);

// Why two runs differ, given that their outputs started with different poisons.
struct Differences {
  Differences(const Case& with_nan, const Case& with_finite);

  int64_t unwritten = 0;
  int64_t changed = 0;
  std::string first;  // element
};

// As verify(), and says if the wrong elements are left over from the call before.
Verdict verify_after(const Case& judged, const Case& before);

}  // namespace fp8check
