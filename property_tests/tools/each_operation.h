// Tests that run once for each operation.
#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "core/operation.h"
#include "tools/subjects.h"

namespace fp8check::testing {

class OnEachOperation : public ::testing::TestWithParam<const Operation*> {
 protected:
  // At one small shape.
  static Request small_request() {
    return request_for(GetParam()->name(), "sm_90",
                       {fmt::to_string(fmt::join(GetParam()->golden_shape(), "x"))});
  }
};

inline std::string operation_name(const ::testing::TestParamInfo<const Operation*>& test) {
  std::string name = test.param->name();
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace fp8check::testing
