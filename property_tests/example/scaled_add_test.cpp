// The example operation, in a program whose registry holds nothing else.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/operation.h"
#include "fp8check/check.h"
#include "selftest/selftest.h"

namespace fp8check {

const Operation& scaled_add_operation();

const std::vector<const Operation*>& all_operations() {
  static const std::vector<const Operation*> operations{&scaled_add_operation()};
  return operations;
}

namespace scaled_add_test {
namespace {

Case realistic_case(const std::string& shape) {
  return plan({"scaled-add", "gfx942", {shape}, {}, Level::quick, 1, {}, {}}).front().make();
}

TEST(Example, CatchesAndNamesEveryMutantAndFailsNoRightKernel) {
  const std::vector<Mutant> mutants = mutants_of(scaled_add_operation());
  const std::vector<MutantScore> scores = score(mutants, 1);
  ASSERT_GE(mutants.size(), 10);
  for (size_t i = 0; i < mutants.size(); ++i) {
    EXPECT_TRUE(scores[i].caught) << mutants[i].id;
    EXPECT_THAT(scores[i].diagnosis, ::testing::Contains(name_of(mutants[i].kind)))
        << mutants[i].id;
  }
  const RightKernelScore right = score_right_kernels(scaled_add_operation(), 40, 1);
  EXPECT_EQ(right.cases, 40);
  EXPECT_THAT(right.false_alarms, ::testing::IsEmpty());
}

TEST(Example, PassesAKernelThatUsesAnFmaAndAgreesWithTheOracle) {
  Case filled = reference(realistic_case("5x37"));
  EXPECT_TRUE(scaled_add_operation().agrees_with_oracle(filled));
  const auto at = [&](const char* name, int64_t i) {
    return static_cast<float>(filled.tensors.at(name).value(i));
  };
  Tensor& out = filled.tensors.at("out");
  for (int64_t i = 0; i < out.size(); ++i) {
    out.set_value(i, std::fma(at("a", i), at("a_scale", i / 37), at("b", i) * at("b_scale", 0)));
  }
  EXPECT_EQ(verify(filled).status, Status::pass);
  out.set_value(3, 2 * out.value(3) + 1);
  EXPECT_EQ(verify(filled).wrong, 1);
  EXPECT_FALSE(scaled_add_operation().agrees_with_oracle(filled));
}

TEST(Example, ItsSignatureChecksAndCropsItsTensors) {
  Case inputs = realistic_case("5x37");
  const Case part = scaled_add_operation().crop(inputs, {"M", 2, 3}).value_or(Case{});
  EXPECT_EQ(scaled_add_operation().lengths(part), (Shape{3, 37}));
  EXPECT_EQ(part.tensors.at("a_scale").value(0), inputs.tensors.at("a_scale").value(2));

  inputs.tensors["a_scale"] = Tensor(Dtype::f32, {4, 1});
  EXPECT_THAT([&] { reference(inputs); },
              ::testing::ThrowsMessage<Error>(
                  "tensor 'a_scale' has shape [4,1], but must have [5,1] for [M,1] with M = 5"));
}

}  // namespace
}  // namespace scaled_add_test
}  // namespace fp8check
