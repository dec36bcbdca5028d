// Faults that show only because the checker owns the buffers.
#include <gmock/gmock.h>

#include <cstring>
#include <span>

#include "core/supports.h"
#include "io/file.h"
#include "selftest/selftest.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::subject_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using Kernel = Tampered::Kernel;

constexpr int kSecondRun = 3;  // on the case itself: the second call has other data

Verdict run_tampered(const Tampered::Wrapper& wrapper, const Keys& keys = {},
                     const Supports& supports = {}) {
  Tampered kernel("sm_90", wrapper);
  Case made = case_of_kind(request_for("blockscale", "sm_90", {"5x20x200"}, keys), "realistic");
  return kernel.subject().run(made, supports);
}

// Runs the kernel, and then `after`.
Tampered::Wrapper then(const std::function<void(const fp8check_call&)>& after) {
  return [after](const fp8check_call& call, const Kernel& kernel) {
    const fp8check_status status = kernel(call);
    after(call);
    return status;
  };
}

void expect_fault(const Verdict& verdict, const std::string& kind, const std::string& note) {
  EXPECT_EQ(verdict.status, Status::fail);
  EXPECT_THAT(verdict.diagnosis, Contains(kind));
  EXPECT_THAT(verdict.notes, Contains(HasSubstr(note)));
}

TEST(Subject, PassesAnUntouchedKernel) {
  const Verdict verdict = run_tampered(then([](const fp8check_call&) {}));
  EXPECT_EQ(verdict.status, Status::pass);
  EXPECT_EQ(verdict.method, Method::replay);
}

TEST(Subject, SeesWritesOutsideTheOutput) {
  const auto write_at = [](const std::string& name, int64_t offset) {
    return then([=](const auto& call) { tensor_in(call, name).data()[offset] = std::byte{1}; });
  };
  expect_fault(run_tampered(write_at("out", -1)), "out-of-bounds", "before the start of 'out'");
  expect_fault(run_tampered(write_at("out", 3000)), "out-of-bounds", "past the end of 'out'");
  expect_fault(run_tampered(write_at("a_scale", 11)), "out-of-bounds",
               "row 1 of its input 'a_scale'");
  const auto into_gap = then([](const fp8check_call& call) {
    Tensor out = tensor_in(call, "out");
    if (out.strides()[0] > 40) out.data()[40] = std::byte{0};
  });
  expect_fault(run_tampered(into_gap), "out-of-bounds", "gap after row 0");
}

TEST(Subject, SeesAnElementThatWasNeverWritten) {
  const Verdict verdict = run_tampered([](const fp8check_call& call, const Kernel& kernel) {
    Tensor out = tensor_in(call, "out");
    const uint64_t before = out.code(99);
    const fp8check_status status = kernel(call);
    out.set_code(99, before);
    return status;
  });
  expect_fault(verdict, "output-unwritten", "1 elements");
  EXPECT_EQ(verdict.worst.at(0).index, (Shape{4, 19}));
}

TEST(Subject, SeesASecondRunThatDiffers) {
  int calls = 0;
  const auto flaky = then([&](const fp8check_call& call) {
    Tensor out = tensor_in(call, "out");
    if (++calls == kSecondRun) out.set_code(7, out.code(7) ^ 0x40);
  });
  expect_fault(run_tampered(flaky), "flaky-tile", "out[0,7]");
  calls = 0;
  EXPECT_EQ(run_tampered(flaky, {{"deterministic", "false"}}).status, Status::fail);
}

TEST(Subject, SeesAnIgnoredStrideUnlessTheKernelDeclaresIt) {
  const auto contiguous_a = [](const fp8check_call& call, const Kernel& kernel) {
    std::vector tensors(call.tensors, call.tensors + call.tensor_count);
    const Shape strides{200, 1};
    tensors[0].strides = strides.data();
    fp8check_call changed = call;
    changed.tensors = tensors.data();
    return kernel(changed);
  };
  expect_fault(run_tampered(contiguous_a), "stride-ignored", "gaps between the rows");
  EXPECT_EQ(run_tampered(contiguous_a, {}, {{}, false}).status, Status::pass);
}

TEST(Subject, SeesTheStrideOfOneTensorUsedForAnother) {
  const auto b_like_a = [](const fp8check_call& call, const Kernel& kernel) {
    std::vector tensors(call.tensors, call.tensors + call.tensor_count);
    const auto b = std::ranges::find(tensors, std::string_view("b"), &fp8check_tensor::name);
    b->strides = tensors[0].strides;
    fp8check_call changed = call;
    changed.tensors = tensors.data();
    return kernel(changed);
  };
  expect_fault(run_tampered(b_like_a), "stride-ignored", "gaps between the rows");
}

// As a wrapper does that prepares its weights once for each address.
TEST(Subject, SeesAnInputThatWasKeptFromTheFirstCall) {
  for (const char* name : {"b", "b_scale"}) {
    std::map<const void*, Tensor> prepared;
    const Verdict verdict = run_tampered(
        [&](const fp8check_call& call, const Kernel& kernel) {
          Tensor given = tensor_in(call, name);
          const Tensor fresh = clone(given);
          const auto assign = [&](const Tensor& from) {
            for (int64_t i = 0; i < from.size(); ++i) given.set_code(i, from.code(i));
          };
          assign(prepared.try_emplace(given.data(), fresh).first->second);
          const fp8check_status status = kernel(call);
          assign(fresh);
          return status;
        },
        {}, {{}, false});
    EXPECT_EQ(verdict.status, Status::fail) << name;
    EXPECT_GT(verdict.wrong, 45) << name;  // of 100; half of the rows of b change
  }
}

TEST(Subject, KeepsAFailureWhenTheSecondRunIsRefused) {
  for (const fp8check_status refusal : {FP8CHECK_UNSUPPORTED, FP8CHECK_UNAVAILABLE}) {
    int calls = 0;
    const auto idle = [&](const auto&, const auto&) {
      return ++calls < kSecondRun ? FP8CHECK_OK : refusal;
    };
    EXPECT_EQ(run_tampered(idle).status, Status::fail);
  }
}

TEST(Subject, NeverPassesAKernelThatDidNotRun) {
  const auto answering = [](fp8check_status status) {
    return run_tampered([=](const auto&, const auto&) { return status; }).status;
  };
  EXPECT_EQ(answering(FP8CHECK_OK), Status::fail);
  EXPECT_EQ(answering(FP8CHECK_FAILED), Status::fail);
  EXPECT_EQ(answering(FP8CHECK_UNSUPPORTED), Status::skipped);
  EXPECT_EQ(answering(FP8CHECK_UNAVAILABLE), Status::not_run);

  Tampered nothing("sm_90", [](const auto&, const auto&) { return FP8CHECK_UNSUPPORTED; });
  EXPECT_EQ(check(request_for("mma", "sm_90"), nothing.subject()).status(), Status::not_run);
}

TEST(Subject, AKernelForMatricesAloneMayRefuseABatch) {
  fp8check_status refusal = FP8CHECK_UNSUPPORTED;
  Tampered matrices("sm_90", [&](const fp8check_call& call, const auto& kernel) {
    return call.tensors[0].rank > 2 ? refusal : kernel(call);
  });
  const auto skipped = [&](const Request& request) {
    const Report report = check(request, matrices.subject());
    EXPECT_EQ(report.status(), Status::pass);
    return std::ranges::count(report.cases, Status::skipped, &Verdict::status);
  };
  for (const char* kernel : {"convert", "mma"}) {
    Request request = request_for(kernel, "sm_90");
    EXPECT_GT(skipped(request), 0) << kernel;
    request.supports.dimensions["B"].max = 1;
    EXPECT_EQ(skipped(request), 0) << kernel;
  }
  EXPECT_EQ(check(request_for("mma", "sm_90", {"2x3x8x32"}), matrices.subject()).status(),
            Status::not_run);
  refusal = FP8CHECK_FAILED;  // which is also how a plug-in reports an illegal address
  EXPECT_EQ(check(request_for("mma", "sm_90"), matrices.subject()).status(), Status::fail);
}

TEST(Subject, HoldsAPluginToItsPromiseOfStrides) {
  const auto contiguous = [](const fp8check_call& call, const Kernel& kernel) {
    return tensor_in(call, "a").strides()[0] == 200 ? kernel(call) : FP8CHECK_UNSUPPORTED;
  };
  const Verdict unpromised = run_tampered(contiguous);
  EXPECT_EQ(unpromised.status, Status::pass);
  EXPECT_EQ(unpromised.refused.at(0).what, "strided");
  EXPECT_EQ(run_tampered(contiguous, {}, parse_supports({{"strided", "true"}})).status,
            Status::fail);
}

// Right, but for the 25th call on the same data.
Tampered::Wrapper racy(const std::function<bool(const fp8check_call&)>& takes = {}) {
  return [takes, calls = std::map<std::string, int>(), known = std::map<std::string, Tensor>()](
             const fp8check_call& call, const Kernel& /*kernel*/) mutable {
    if (takes && !takes(call)) return FP8CHECK_UNSUPPORTED;
    const std::string data = checksum_of(tensor_in(call, "a").contiguous());
    if (!known.contains(data)) known[data] = reference(views_of(call)).tensors.at("out");
    Tensor out = tensor_in(call, "out");
    for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, known[data].code(i));
    if (++calls[data] == 25) out.set_code(0, out.code(0) ^ 0x4000);
    return FP8CHECK_OK;
  };
}

TEST(Subject, LooksForRacesInEveryCheckAndAfterARefusal) {
  Tampered kernel("sm_90",
                  racy([](const auto& call) { return tensor_in(call, "a").shape()[1] == 256; }));
  Request request = request_for("blockscale", "sm_90", {"3x8x200", "3x8x256"});
  for (request.seed = 1; request.seed <= 2; ++request.seed) {
    EXPECT_EQ(check(request, kernel.subject()).status(), Status::fail);
  }
}

TEST(Subject, LooksForRacesInALargeCaseAndInASavedOneOfAnyName) {
  Tampered kernel("sm_90", racy());
  Case large = case_of_kind(request_for("blockscale", "sm_90", {"1x1100x4096"}), "realistic");
  EXPECT_THAT(kernel.subject().run(large).confirmed, Contains("flaky-tile"));

  const TempDir folder;
  save_case(case_of_kind(request_for("blockscale", "sm_90", {"3x8x256"}), "positions"),
            folder / "any.safetensors");
  Case saved = load_case(folder / "any.safetensors");
  EXPECT_THAT(kernel.subject().run(saved).confirmed, Contains("flaky-tile"));
}

}  // namespace
}  // namespace fp8check::testing::subject_test
