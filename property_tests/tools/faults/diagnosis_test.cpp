// What a failure confirms, for faulty kernels that share no code with the mutants.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <set>

#include "core/contract.h"
#include "numerics/format_traits.h"
#include "tools/subjects.h"

namespace fp8check::testing::diagnosis_test {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::IsSubsetOf;
using ::testing::IsSupersetOf;

using Kernel = std::function<void(Case&)>;
using Step = std::function<float(float)>;

// The kinds that any of the cases confirms. Some case must fail.
std::set<std::string> confirmed_of(const Request& request, const Kernel& kernel) {
  std::set<std::string> kinds;
  bool failed = false;
  for (const PlannedCase& planned : plan(request)) {
    Case made = with_blank_outputs(planned.make());
    kernel(made);
    const Verdict verdict = verify(made);
    failed = failed || verdict.status == Status::fail;
    kinds.insert(verdict.confirmed.begin(), verdict.confirmed.end());
  }
  EXPECT_TRUE(failed);
  return kinds;
}

Request finite(Request request) {
  request.supports.nan = false;
  return request;
}

Step cut_to(int bits) {
  return [bits](float x) {
    return std::bit_cast<float>(std::bit_cast<uint32_t>(x) >> (24 - bits) << (24 - bits));
  };
}

// A block-scaled GEMM. `held` acts on its running sum, and `last` on its result.
Kernel gemm(const Step& held, const Step& last) {
  return [=](Case& made) {
    const auto at = [&](const char* name, int64_t row, int64_t column) {
      const Tensor& tensor = made.tensors.at(name);
      return static_cast<float>(tensor.value(row * tensor.shape()[1] + column));
    };
    Tensor& out = made.tensors.at("out");
    const int64_t length = made.tensors.at("a").shape()[1];
    for (int64_t i = 0; i < out.size(); ++i) {
      const int64_t m = i / out.shape()[1];
      const int64_t n = i % out.shape()[1];
      float sum = 0;
      for (int64_t first = 0; first < length; first += 128) {
        float block = 0;
        for (int64_t k = first; k < std::min(first + 128, length); ++k) {
          block += at("a", m, k) * at("b", n, k);
        }
        sum =
            held(sum + block * at("a_scale", m, first / 128) * at("b_scale", n / 128, first / 128));
      }
      out.set_value(i, last(sum));
    }
  };
}

// A quantizer of groups of 128, as vLLM's is but for its rounding.
Kernel quantizer(Rounding rounding) {
  return [rounding](Case& made) {
    const Tensor& x = made.tensors.at("x");
    for (int64_t first = 0; first < x.size(); first += 128) {
      double amax = 1e-10F;
      for (int64_t i = first; i < first + 128; ++i) amax = std::max(amax, std::abs(x.value(i)));
      const float scale = static_cast<float>(amax) / 448;
      made.tensors.at("out_scale").set_value(first / 128, scale);
      for (int64_t i = first; i < first + 128; ++i) {
        const float quotient = static_cast<float>(x.value(i)) / scale;
        made.tensors.at("out").set_code(
            i, encode(Dtype::e4m3fn, quotient, rounding, Overflow::saturate));
      }
    }
  };
}

Kernel cast(Rounding rounding) {
  return [rounding](Case& made) {
    const Tensor& x = made.tensors.at("x");
    for (int64_t i = 0; i < x.size(); ++i) {
      made.tensors.at("out").set_code(
          i, encode(Dtype::e4m3fn, x.value(i), rounding, Overflow::saturate));
    }
  };
}

TEST(Confirmed, TruncationIsNotTakenForARuleForTies) {
  const Request groups =
      finite(request_for("quant-group", "sm_90", {"4x256"}, {{"recipe", "vllm-cuda"}}));
  const Request casts = finite(request_for("convert", "sm_90", {"8x200"}));
  for (const auto& [rounding, kind] :
       {std::pair(Rounding::toward_zero, "truncation"), {Rounding::nearest_away, "ties-away"}}) {
    EXPECT_THAT(confirmed_of(groups, quantizer(rounding)), ElementsAre(kind));
    EXPECT_THAT(confirmed_of(casts, cast(rounding)), ElementsAre(kind));
  }
  EXPECT_THAT(confirmed_of(finite(request_for("blockscale", "cpu", {"5x40x288"})),
                           gemm(cut_to(24), cut_to(8))),
              ElementsAre("truncation"));
}

// It gives nothing but zeros where a probe's large terms cancel. No mutant keeps just 18 bits.
TEST(Confirmed, LostPrecisionIsNotTakenForAnotherFault) {
  const Request request = finite(request_for("blockscale", "cpu", {"1x40x1100"}));
  const Step in_bf16 = [](float x) { return static_cast<float>(round_to(Dtype::bf16, x)); };
  EXPECT_THAT(confirmed_of(request, gemm(in_bf16, cut_to(24))), ElementsAre("narrow-accumulator"));
  EXPECT_THAT(confirmed_of(request, gemm(cut_to(18), cut_to(24))),
              IsSubsetOf({"narrow-accumulator"}));
}

Verdict cast_verdict(const std::vector<float>& values, Rounding rounding) {
  const Tensor x = Tensor::copy_of(Dtype::f32, {1, std::ssize(values)}, values.data());
  Case made = with_blank_outputs({"", "convert", "sm_90", {}, {{"x", x}}, {}});
  cast(rounding)(made);
  return verify(made);
}

TEST(Confirmed, NothingIsIfTwoKindsGiveTheSameBits) {
  // Each is a tie whose even neighbour is the larger.
  const Verdict verdict =
      cast_verdict({1.1875, 1.4375, 2.375, 2.875, 4.75, 5.75}, Rounding::toward_zero);
  EXPECT_THAT(verdict.confirmed, IsEmpty());
  EXPECT_THAT(verdict.diagnosis, IsSupersetOf({"truncation", "ties-toward-zero"}));
}

TEST(Confirmed, NothingIsByOneWrongElement) {
  const Verdict one = cast_verdict({1.1, 1, 2, 3, 4}, Rounding::toward_zero);
  EXPECT_THAT(one.confirmed, IsEmpty());
  EXPECT_THAT(one.diagnosis, ElementsAre("truncation"));
  EXPECT_THAT(cast_verdict({1.1, 1.2, 2.2, 3.2, 4}, Rounding::toward_zero).confirmed,
              ElementsAre("truncation"));
}

}  // namespace
}  // namespace fp8check::testing::diagnosis_test
