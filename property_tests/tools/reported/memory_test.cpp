// Public reports of faults of memory and state, each rebuilt around the built-in kernel.
#include <gmock/gmock.h>

#include <cstring>

#include "core/contract.h"
#include "core/plan.h"
#include "selftest/selftest.h"
#include "tools/subjects.h"

namespace fp8check::testing::memory_test {
namespace {

using Kernel = Tampered::Kernel;

// Expects that the plain kernel passes a case, and that the tampered one fails with `kind`.
void expect_caught(const Request& request, const std::string& kind,
                   const Tampered::Wrapper& wrapper) {
  Case made = case_of_kind(request, "realistic");
  Tampered mended(request.arch,
                  [](const auto& call, const Kernel& kernel) { return kernel(call); });
  EXPECT_EQ(mended.subject().run(made).status, Status::pass);
  const Verdict verdict = Tampered(request.arch, wrapper).subject().run(made);
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_THAT(verdict.diagnosis, ::testing::Contains(kind)) << text_of(verdict);
}

// The same for one of the self-test's own mutants, which can pose as a device.
void expect_caught(const Request& request, const std::string& id) {
  for (const Mutant& mutant : mutants_of(find_operation(request.kernel))) {
    if (mutant.id != id) continue;
    Case made = case_of_kind(request, "realistic");
    EXPECT_EQ(verify(reference(made)).status, Status::pass);
    const Verdict verdict = mutant.on_buffers(made);
    EXPECT_THAT(verdict.diagnosis, ::testing::ElementsAre(name_of(mutant.kind)))
        << text_of(verdict);
    return;
  }
  FAIL() << "there is no such mutant";
}

// vllm-project/vllm#53390
TEST(Reported, Row13_RowOffsetIn32Bits) {
  expect_caught(request_for("silu-mul", "sm_90", {"4x256"}), "index-wrap-32.input");
}

// sgl-project/sglang#28685: in some runs, a row at a tile's edge misses a block of K.
TEST(Reported, Row21_AFewRowsWrongInSomeRuns) {
  int calls = 0;
  expect_caught(request_for("blockscale", "gfx950", {"56x32x512"}), "flaky-tile",
                [&](const fp8check_call& call, const Kernel& kernel) {
                  Tensor scales = tensor_in(call, "a_scale");
                  const uint64_t kept = scales.code(15 * 4 + 2);
                  if (++calls % 20 == 0) scales.set_code(15 * 4 + 2, 0);
                  const fp8check_status status = kernel(call);
                  scales.set_code(15 * 4 + 2, kept);
                  return status;
                });
}

// vllm-project/vllm#55534
TEST(Reported, Row26_StridesRebuiltFromTheShape) {
  expect_caught(request_for("a8w8", "sm_90", {"4x32x256"}), "stride-ignored",
                [](fp8check_call call, const Kernel& kernel) {
                  std::vector tensors(call.tensors, call.tensors + call.tensor_count);
                  const Shape packed{256, 1};
                  tensors.front().strides = packed.data();
                  call.tensors = tensors.data();
                  return kernel(call);
                });
}

// deepseek-ai/DeepGEMM#343: a load goes through the descriptor of the launch before.
TEST(Reported, Row28_ALoadUsesAStaleDescriptor) {
  std::optional<Tensor> earlier;
  expect_caught(request_for("blockscale", "sm_90", {"48x32x256"}), "flaky-tile",
                [&](const fp8check_call& call, const Kernel& kernel) {
                  Tensor a = tensor_in(call, "a");
                  const Tensor own = clone(a);
                  const auto load_tile = [&](const Tensor& from) {
                    for (int64_t i = 16 * 256; i < 32 * 256; ++i) a.set_code(i, from.code(i));
                  };
                  load_tile(earlier.value_or(own));
                  const fp8check_status status = kernel(call);
                  load_tile(own);
                  earlier = own;
                  return status;
                });
}

// ROCm/FlyDSL#969: the padded rows of the last tile are stored too.
TEST(Reported, Row31_PaddedRowsAreStored) {
  expect_caught(request_for("a8w8", "gfx942", {"288x16x64"}), "out-of-bounds",
                [](const fp8check_call& call, const Kernel& kernel) {
                  Tensor out = tensor_in(call, "out");
                  const int64_t stride = out.strides()[0];
                  std::memset(out.data() + 288 * stride, 0, (384 - 288) * stride);
                  return kernel(call);
                });
}

// AMD-AGI/Primus-Turbo#397
TEST(Reported, Row36_RowsOutsideEveryGroupAreNeverWritten) {
  expect_caught(request_for("blockscale", "gfx942", {"20x32x128"}), "output-unwritten",
                [](const fp8check_call& call, const Kernel& kernel) {
                  Tensor out = tensor_in(call, "out");
                  const Tensor before = clone(out);
                  const fp8check_status status = kernel(call);
                  for (int64_t i = 17 * 32; i < out.size(); ++i) out.set_code(i, before.code(i));
                  return status;
                });
}

// ROCm/aiter#5769: what is read over the padded tokens is discarded, so no value shows it.
TEST(Reported, Row37_PaddedTokensAreRead) {
  Request request = request_for("moe", "sm_90");
  request.shapes = {"M=3,H=128,I=128,E=8,topk=2"};
  expect_caught(request, "out-of-bounds.load");
}

}  // namespace
}  // namespace fp8check::testing::memory_test
