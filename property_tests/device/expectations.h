// What the built-in kernels must do, emulated or on a GPU.
#pragma once

#include <gtest/gtest.h>

#include "device/harness.h"

namespace fp8check::testing {

inline void expect_exact(const Outcome& outcome) {
  EXPECT_EQ(outcome.answer.status, FP8CHECK_OK) << outcome.answer.message;
  EXPECT_EQ(outcome.wrong, 0);
}

inline std::vector<BlockscaleCase> blockscale_cases() {
  return {
      {1, 1, 1, {}},
      {67, 131, 161, {{"out_dtype", "bf16"}, {"bias", "f32"}}},
      {5, 70, 300, {{"a_dtype", "e5m2"}, {"block", "32x32"}, {"a_scale_layout", "transposed"}}},
      {18, 9, 200, {{"b_dtype", "e5m2"}, {"block", "1x64"}, {"b_scale_layout", "transposed"}}},
      {3, 80, 160, {{"b_layout", "preshuffle-16x16"}, {"out_dtype", "f16"}}, 0, true},
      {3, 32, 288, {{"b_layout", "preshuffle-16x16"}, {"a_dtype", "e5m2"}, {"b_dtype", "e5m2"}}},
      {4, 9, 700, {{"splits", "4"}, {"bias", "f16"}}, 256},
      {4, 9, 700, {{"partials", "bf16"}}, 384},
      {4, 9, 700, {{"partials", "f16"}, {"splits", "8"}}, 128},
      {4, 33, 99, {{"out_dtype", "bf16"}, {"bias", "bf16"}, {"bias_add", "after-round"}}},
  };
}

// with_plugin(unit, use) calls use(plugin).
template <class WithPlugin>
void expect_kernels_match_the_models(const Arch& arch, WithPlugin with_plugin) {
  const std::vector<std::pair<Dtype, Dtype>> pairs{
      {arch.e4m3, arch.e4m3},    {arch.e4m3, arch.e5m2},   {arch.e5m2, arch.e4m3},
      {arch.e5m2, arch.e5m2},    {Dtype::f16, Dtype::f16}, {Dtype::bf16, Dtype::bf16},
      {Dtype::int8, Dtype::int8}};
  for (const auto& pair : pairs) {
    for (Unit unit : units_for(arch, pair.first, pair.second)) {
      if (unit.name == "tcgen05") continue;
      SCOPED_TRACE(arch.name + " " + unit.name + " " + std::string(name_of(pair.first)) + " x " +
                   std::string(name_of(pair.second)));
      with_plugin(unit, [&](const fp8check_plugin& plugin) {
        expect_exact(run_mma(plugin, arch, unit, pair.first, pair.second));
        if (pair != pairs[0]) return;
        for (const BlockscaleCase& shape : blockscale_cases()) {
          SCOPED_TRACE(::testing::PrintToString(shape.keys));
          expect_exact(run_blockscale(plugin, arch, unit, shape));
        }
      });
    }
  }
}

}  // namespace fp8check::testing
