#include "fast/repeats.h"

#include <fmt/format.h>

#include "fast/outputs.h"
#include "gemm/bound.h"
#include "reference/fast/targets.h"
#include "reference/gemm_cases.h"
#include "support/property.h"

namespace fp8check::fast::repeats_test {
namespace {

using testing::draw;
using testing::draw_from;

// Copies of an operand's one row, under these powers of two.
Operand repeated(const Operand& one, const std::vector<int>& shifts) {
  const int64_t k = one.codes.size();
  Operand all{Tensor(one.codes.dtype(), {std::ssize(shifts), k}), {}, 1, one.groups};
  for (int64_t i = 0; i < all.codes.size(); ++i) all.codes.set_code(i, one.codes.code(i % k));
  for (const int shift : shifts) {
    for (const float scale : one.scales) all.scales.push_back(std::ldexp(scale, shift));
  }
  return all;
}

std::vector<int> draw_shifts() {
  const int most = draw_from({0, 3, 30, 60});
  return {0, static_cast<int>(draw(-most, most)), static_cast<int>(draw(-most, most)), 0};
}

TEST(Repeats, CertifyAClassJustIfEachOfItsElementsIsExact) {
  int certified = 0;
  int refused = 0;
  testing::for_all(1500, [&]() -> std::string {
    Gemm gemm = testing::draw_nearly_exact_gemm();
    const std::vector<int> b_shifts = draw_shifts();
    gemm.a = repeated(gemm.a, gemm.bias.empty() ? draw_shifts() : std::vector<int>(4));
    gemm.b = repeated(gemm.b, b_shifts);
    for (size_t j = 1; j < b_shifts.size() && !gemm.bias.empty(); ++j) {
      gemm.bias.push_back(std::ldexp(gemm.bias[0], b_shifts[j]));
    }
    const std::optional<Repeats> repeats = find_repeats(gemm);
    if (!repeats) return "";
    bool exact = true;
    for (int64_t i = 0; i < 16; ++i) exact = exact && is_exact(gemm, i / 4, i % 4);
    const auto sums = certified_sums(gemm, *repeats);
    ++(sums ? certified : refused);
    if (sums.has_value() != exact) return exact ? "it is refused" : "it is certified";
    for (int64_t i = 0; i < 16 && sums; ++i) {
      const float sum = (*sums)[repeats->a.of[i / 4] * repeats->b.count() + repeats->b.of[i % 4]] *
                        repeats->b.factor[i % 4] * repeats->a.factor[i / 4];
      const double model = exact_sum(gemm, i / 4, i % 4);
      if (sum == model || (std::isnan(sum) && std::isnan(model))) continue;
      return fmt::format("element {} is {:a}, not {:a}", i, sum, model);
    }
    return "";
  });
  EXPECT_GT(certified, 200);
  EXPECT_GT(refused, 200);
}

TEST(Repeats, OneBitOfACodeScaleOrBiasMakesAnotherClass) {
  constexpr int64_t kLength = 300;
  Random random(1);
  const Operand one{random_codes(random, Dtype::e4m3fn, 1, kLength, Fill::bell), {1, 3, 5}, 1, 3};
  const auto fresh = [&] {
    const std::vector<int> none(8);
    return Gemm{repeated(one, none), repeated(one, none), 128, std::vector<float>(8, 1), {}};
  };
  const auto classes = [](const Gemm& gemm) {
    const Repeats repeats = find_repeats(gemm).value();
    return repeats.a.count() * repeats.b.count();
  };
  EXPECT_EQ(classes(fresh()), 1);
  for (int64_t k = 0; k < kLength; ++k) {
    Gemm gemm = fresh();
    Tensor& codes = (k % 2 == 0 ? gemm.a : gemm.b).codes;
    codes.set_code(5 * kLength + k, codes.code(k) ^ 1 << k % 8);
    ASSERT_EQ(classes(gemm), 2) << k;
  }
  for (int group = 0; group < 3; ++group) {
    Gemm gemm = fresh();
    gemm.b.scales[15 + group] *= 2;
    EXPECT_EQ(classes(gemm), 2);
  }
  Gemm gemm = fresh();
  gemm.bias[7] = 2;
  EXPECT_EQ(classes(gemm), 2);
}

// Every high half of an f32, with low halves on and beside the ties of bf16 and f16.
std::vector<float> hard_sums() {
  std::vector<float> sums;
  for (uint32_t high = 0; high < 1 << 16; ++high) {
    constexpr std::array<uint32_t, 9> kLow{0,      0x8000, 0x7FFF, 0x8001, 0x1000,
                                           0xF000, 0xFFF,  1,      0x3000};
    for (const uint32_t turn : {high, high / 2 + 4}) {
      sums.push_back(std::bit_cast<float>(high << 16 | kLow[turn % kLow.size()]));
    }
  }
  sums.resize(sums.size() + 3, 65520);  // f16's last tie, in a partial vector
  return sums;
}

TEST(FastOutputs, HaveTheScalarCodesAndFindEachDifference) {
  const std::vector<float> sums = hard_sums();
  constexpr Rounding kToZero = Rounding::toward_zero;
  for (const Dtype out : {Dtype::bf16, Dtype::f16, Dtype::f32}) {
    for (const GemmContract& contract : std::vector<GemmContract>{
             {},
             {.bias_after_round = true},
             {.rounding = kToZero},
             {.bias_after_round = true, .rounding = kToZero},
             {.bias_after_round = true, .rounding = kToZero, .bias_rounding = kToZero}}) {
      Gemm gemm;
      gemm.contract = contract;
      gemm.contract.out = out;
      gemm.bias.assign(sums.size(), 0x1.4p-3);
      Tensor expected(out, {std::ssize(sums)});
      int64_t non_finite = 0;
      for (int64_t j = 0; j < expected.size(); ++j) {
        expected.set_code(j, output_code(gemm, j, sums[j]));
        non_finite += std::isfinite(expected.value(j)) ? 0 : 1;
      }
      on_every_target([&] {
        Tensor got(out, expected.shape());
        store_outputs(gemm, 0, sums, 1, got.data());
        for (int64_t j = 0; j < got.size(); ++j) {
          ASSERT_TRUE(got.code(j) == expected.code(j) ||
                      (std::isnan(got.value(j)) && std::isnan(expected.value(j))))
              << fmt::format("{:a} as {}", sums[j], name_of(out));
        }
        EXPECT_EQ(non_finite_in(got).count, non_finite);
        const std::vector<int64_t> changed{0, 17, 32000, got.size() - 1};
        for (const int64_t j : changed) got.set_code(j, got.code(j) ^ 1);
        EXPECT_EQ(differences(gemm, 0, sums, 1, got.data()), changed);
      });
    }
  }
}

}  // namespace
}  // namespace fp8check::fast::repeats_test
