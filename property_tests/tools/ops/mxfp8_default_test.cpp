// mxfp8 may keep its sum in a narrow unit unasked only where the unit applies the scales.
#include <gtest/gtest.h>

#include "core/contract.h"
#include "tools/subjects.h"

namespace fp8check::testing::mxfp8_default_test {
namespace {

// One product of 1 and then products of 2^-14, under scales of 1. A sum of 14 bits stays at 1.
Case with_a_stuck_sum(const std::string& arch, const Keys& keys) {
  constexpr int64_t kLength = 4096;
  Case made{"", "mxfp8", arch, keys, {}, {}};
  for (const std::string name : {"a", "b"}) {
    Tensor& codes = made.tensors[name] = Tensor(Dtype::e4m3fn, {1, kLength});
    for (int64_t k = 0; k < kLength; ++k) codes.set_value(k, k == 0 ? 1 : 0x1p-7);
    Tensor& scales = made.tensors[name + "_scale"] = Tensor(Dtype::e8m0, {1, kLength / 32});
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, 1);
  }
  (made.tensors["out"] = Tensor(Dtype::bf16, {1, 1})).set_value(0, 1);  // the exact sum is 1.25
  return made;
}

TEST(Mxfp8, ASumThatIsNeverPromotedMustBeDeclared) {
  for (const char* arch : {"sm_89", "sm_90"}) {
    EXPECT_EQ(verify(with_a_stuck_sum(arch, {})).status, Status::fail) << arch;
    EXPECT_EQ(verify(with_a_stuck_sum(arch, {{"accumulate", "fast"}})).status, Status::pass);
  }
  EXPECT_EQ(with_complete_contract(with_a_stuck_sum("gfx950", {})).keys.at("accumulate"), "fast");
}

}  // namespace
}  // namespace fp8check::testing::mxfp8_default_test
