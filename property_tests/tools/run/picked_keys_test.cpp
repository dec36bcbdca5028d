#include "run/picked_keys.h"

#include <gmock/gmock.h>

#include "core/plan.h"
#include "run/kernel_host.h"
#include "tools/subjects.h"

namespace fp8check::testing::picked_keys_test {
namespace {

// The built-in kernel, for which the library asks for narrow partial sums. It refuses the first
// case, and may spoil the others.
class RefusesFirst final : public KernelHost {
 public:
  explicit RefusesFirst(bool is_wrong) : is_wrong_(is_wrong) {}

  KernelFacts facts() override {
    KernelFacts facts;
    facts.keys_at = [](const Case&, const Shape&) {
      return Keys{{"partials", "bf16"}, {"splits", "8"}};
    };
    return facts;
  }

  std::shared_ptr<KernelHost> prepare(const Case& /*next*/) override {
    ++cases_;
    return nullptr;
  }

  fp8check_plugin plugin() override {
    fp8check_plugin plugin{};
    plugin.name = "refuses-first";
    plugin.context = this;
    plugin.run = [](void* context, const fp8check_call* call, char* message) {
      auto& self = *static_cast<RefusesFirst*>(context);
      if (self.cases_ == 1) return FP8CHECK_UNSUPPORTED;
      const fp8check_plugin right = self.emulation_.plugin();
      const fp8check_status status = right.run(right.context, call, message);
      if (self.is_wrong_) tensor_in(*call, "out").set_value(0, 1e9);
      return status;
    };
    return plugin;
  }

 private:
  Emulation emulation_{find_arch("gfx950"), 0};
  bool is_wrong_;
  int cases_ = 0;
};

TEST(PickedKeys, FurtherCasesRunThoughTheFirstIsSkipped) {
  const Request request = request_for("blockscale", "gfx950", {"2x64x2048"});
  for (const bool is_wrong : {false, true}) {
    Subject subject(std::make_shared<RefusesFirst>(is_wrong), "gfx950");
    Case inputs = case_of_kind(request, "positions");
    Names warnings;
    const Verdict verdict = run_with_picked_keys(subject, request, inputs, {}, warnings);
    EXPECT_EQ(verdict.status, is_wrong ? Status::fail : Status::pass) << text_of(verdict);
    EXPECT_EQ(verdict.refused.size(), 1);
  }
}

}  // namespace
}  // namespace fp8check::testing::picked_keys_test
