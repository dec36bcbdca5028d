#include <fp8check/gtest.h>
#include <fp8check/plugin.h>
#include <gmock/gmock.h>
#include <gtest/gtest-spi.h>

namespace {

using fp8check::Passes;

fp8check::Request small_request() {
  fp8check::Request request;
  request.kernel = "blockscale";
  request.arch = "sm_90";
  request.shapes = {"3x16x200"};
  return request;
}

TEST(Installed, PassesTheBuiltInKernel) {
  auto subject = fp8check::Subject::backend("emulated", "sm_90");
  EXPECT_THAT(fp8check::check(small_request(), subject), Passes());
}

TEST(Installed, PrintsTheReportOfAKernelThatDoesNothing) {
  fp8check_plugin idle{};
  idle.name = "idle";
  idle.run = [](void*, const fp8check_call*, char*) { return FP8CHECK_OK; };
  fp8check::Subject subject(idle, "sm_90");
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(fp8check::check(small_request(), subject), Passes()),
                          "48 elements were never written");
}

TEST(Installed, JudgesTensorsInHand) {
  const fp8check::Case inputs = fp8check::plan(small_request()).front().make();
  EXPECT_THAT(fp8check::verify(inputs), testing::Not(Passes()));
  fp8check::Case filled = fp8check::reference(inputs);
  EXPECT_THAT(fp8check::verify(filled), Passes());
  fp8check::Tensor& out = filled.tensors.at("out");
  out.set_code(17, out.code(17) + 1);
  EXPECT_NONFATAL_FAILURE(EXPECT_THAT(fp8check::verify(filled), Passes()), "out[1,1]");
}

TEST(Installed, ThrowsItsOwnErrors) { EXPECT_THROW(fp8check::plan({}), fp8check::Error); }

}  // namespace
