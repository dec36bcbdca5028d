// The calls that a case gets beyond the usual ones, and those that a large one is spared.
#include <gmock/gmock.h>

#include <cstdio>

#include "run/buffers.h"
#include "tools/subjects.h"

namespace fp8check::testing::call_modes_test {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The built-in kernel, behind a host that acts as that of a Python function does.
class FakeHost final : public KernelHost {
 public:
  Observation first_call;
  std::function<bool(const CallMode&)> is_wrong = [](const CallMode&) { return false; };
  bool can_capture = true;
  std::map<CallMode::Kind, int> calls;

  fp8check_plugin plugin() override {
    const auto run = [](void* host, const fp8check_call* call, char* message) {
      return static_cast<FakeHost*>(host)->run(*call, message);
    };
    return {"fake", this, nullptr, nullptr, nullptr, nullptr, nullptr, run};
  }

 private:
  fp8check_status run(const fp8check_call& call, char* message) {
    ++calls[mode.kind];
    observation = mode.kind == CallMode::observed ? first_call : Observation{mode.config};
    if (mode.kind == CallMode::captured && !can_capture) return FP8CHECK_UNSUPPORTED;
    const fp8check_plugin kernel = emulation_.plugin();
    const fp8check_status status = kernel.run(kernel.context, &call, message);
    Tensor out = tensor_in(call, "out");
    if (is_wrong(mode)) out.set_code(0, out.code(0) ^ 0x4000);
    std::snprintf(message, FP8CHECK_MESSAGE_BYTES, "tile%s", mode.config.c_str());
    return status;
  }

  Emulation emulation_{find_arch("sm_90")};
};

class CallModes : public ::testing::Test {
 protected:
  Verdict run(const Effort& effort) {
    Case made = case_of_kind(request_for("blockscale", "sm_90", {"2x8x128"}), "realistic");
    made.effort = effort;
    host_->calls.clear();
    return Subject(host_, "sm_90").run(made);
  }

  std::shared_ptr<FakeHost> host_ = std::make_shared<FakeHost>();
};

auto is_path(const std::string& name, bool failed) { return ::testing::FieldsAre(name, failed); }

TEST_F(CallModes, ThePickedNameIsThePath) {
  EXPECT_THAT(run({}).paths, ElementsAre(is_path("tile", false)));
  host_->is_wrong = [](const CallMode& mode) { return mode.kind == CallMode::plain; };
  EXPECT_THAT(run({}).paths, ElementsAre(is_path("tile", true)));
}

TEST_F(CallModes, ALargeCaseGetsOneCallInEachConfigUnlessItIsWrong) {
  host_->first_call = {"A", {{"A", "gemm", true}, {"B", "gemm", false}}, true};
  const Verdict right = run({.only_once = true});
  EXPECT_EQ(right.status, Status::pass);
  EXPECT_EQ(right.picked, "tile");
  EXPECT_EQ(host_->calls, (decltype(host_->calls){{CallMode::observed, 1}, {CallMode::forced, 1}}));

  host_->is_wrong = [](const CallMode& mode) { return mode.kind == CallMode::observed; };
  EXPECT_THAT(run({.only_once = true}).confirmed, ElementsAre("flaky-tile"));

  host_->is_wrong = [](const CallMode& mode) { return mode.config == "B"; };
  const Verdict wrong = run({.only_once = true});
  EXPECT_EQ(wrong.notes.at(0), "only in config B");
  EXPECT_THAT(wrong.paths, ElementsAre(is_path("A", false), is_path("B", true)));
}

TEST_F(CallModes, ARaceInOneConfigIsFound) {
  host_->first_call = {"A", {{"A", "gemm", true}, {"B", "gemm", false}}};
  host_->is_wrong = [&](const CallMode& mode) {
    return host_->calls[mode.kind] == 20 && mode.config == "B";
  };
  const Verdict verdict = run({});
  EXPECT_EQ(verdict.notes.at(0), "only in config B");
  EXPECT_THAT(verdict.confirmed, ElementsAre("flaky-tile"));
}

TEST_F(CallModes, AReplayIsJudgedAndItsCaptureIsNot) {
  host_->first_call.may_capture = true;
  host_->is_wrong = [](const CallMode& mode) { return mode.kind == CallMode::captured; };
  EXPECT_EQ(run({}).status, Status::pass);
  host_->is_wrong = [](const CallMode& mode) { return mode.kind == CallMode::replayed; };
  EXPECT_THAT(run({}).notes, Contains(HasSubstr("replay of a CUDA or HIP graph")));
  EXPECT_EQ(run({.seeks_races = false}).status, Status::pass);
  host_->can_capture = false;
  EXPECT_EQ(run({}).status, Status::pass);
}

}  // namespace
}  // namespace fp8check::testing::call_modes_test
