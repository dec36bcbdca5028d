// Paged caches inside large pools.
#include "core/pool.h"

#include <gmock/gmock.h>

#include <cstring>

#include "core/contract.h"
#include "core/supports.h"
#include "core/tensors.h"
#include "run/check_run.h"
#include "selftest/pool_kernel.h"
#include "selftest/selftest.h"
#include "support/paths.h"
#include "tools/subjects.h"

namespace fp8check::testing::pool_test {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;

// It calls itself a device, so that the host's memory is not asked for.
class PoolKernel {
 public:
  explicit PoolKernel(std::function<void(Case& views)> body) : body_(std::move(body)) {}

  Subject subject() {
    fp8check_plugin plugin{};
    plugin.name = "pool";
    plugin.context = this;
    plugin.open = [](void*, fp8check_device* device, char*) {
      std::strcpy(device->arch, "sm_90");
      return FP8CHECK_OK;
    };
    plugin.run = [](void* self, const fp8check_call* call, char*) {
      Case views = views_of(*call);
      static_cast<PoolKernel*>(self)->body_(views);
      return FP8CHECK_OK;
    };
    return {plugin, "sm_90"};
  }

  Verdict judge(Case inputs) {
    return subject().run(inputs, parse_supports({{"strided", "false"}}));
  }

 private:
  std::function<void(Case&)> body_;
};

// With few shapes beside those of the pools, so that planning is quick.
Request small_request(const std::string& kernel) {
  Request request = request_for(kernel, "sm_90");
  request.level = Level::standard;
  request.supports = parse_supports({{"B", "1..4"}, {"Hkv", "1..1"}, {"D", "64..64"}});
  if (kernel == "paged-attention") request.supports.dimensions["Sq"] = {.max = 2};
  return request;
}

std::vector<Case> cases_in_pools(const std::string& kernel, const std::string& kind) {
  std::vector<Case> cases;
  for (const PlannedCase& planned : plan(small_request(kernel))) {
    if (planned.probe == kind && planned.shape.back() == 16) cases.push_back(planned.make());
  }
  return cases;
}

TEST(Pool, EachKindShowsAWrapAtItsLimit) {
  constexpr int64_t kBlockBytes = 16 * 64;
  for (const auto& [kernel, kind, limit, fault] :
       {std::tuple("paged-attention", kBlockIdsProbe, 1 << 16, "page-lookup"),
        {"paged-attention", kPool2GbProbe, (int64_t{1} << 31) / kBlockBytes, "index-wrap-32"},
        {"paged-attention", kPool4GbProbe, (int64_t{1} << 32) / kBlockBytes, "index-wrap-32"},
        {"paged-store", kBlockIdsProbe, 1 << 16, "page-lookup"},
        {"paged-store", kPool2GbProbe, (int64_t{1} << 31) / kBlockBytes, "index-wrap-32"}}) {
    const std::vector<Case> cases = cases_in_pools(kernel, kind);
    EXPECT_EQ(cases.size(), 2) << kernel << ' ' << kind;
    for (const Case& made : cases) {
      const Verdict right =
          PoolKernel([](Case& views) { run_at_ends_of_pool(views, 0); }).judge(made);
      EXPECT_EQ(right.status, Status::pass) << text_of(right);
      const Verdict wrong =
          PoolKernel([wrap = limit](Case& views) { run_at_ends_of_pool(views, wrap); }).judge(made);
      EXPECT_EQ(wrong.status, Status::fail) << made.name;
      EXPECT_THAT(wrong.diagnosis, Contains(fault)) << text_of(wrong);
    }
  }
}

TEST(Pool, TheBuiltInAttentionReachesItsFarBlocks) {
  Case made = cases_in_pools("paged-attention", kPool4GbProbe).front();
  EXPECT_EQ(Subject::backend("emulated", "sm_90").run(made).status, Status::pass);
}

TEST(Pool, AStoreThatAlsoLandsAtAWrappedOffsetFails) {
  PoolKernel kernel([](Case& views) {
    run_at_ends_of_pool(views, 0);
    Tensor& out = views.tensors.at("out_v_cache");
    const int64_t offset = std::ranges::max(integers_in(views.tensors.at("slots"))) * 64;
    std::memcpy(out.data() + offset % (int64_t{1} << 31), out.data() + offset, 64);
  });
  EXPECT_EQ(kernel.judge(cases_in_pools("paged-store", kPool2GbProbe).front()).status,
            Status::fail);
}

TEST(Pool, AFailureShrinksToASmallFileThatFailsAgain) {
  PoolKernel kernel([](Case& views) { run_at_ends_of_pool(views, 1 << 16); });
  Subject subject = kernel.subject();
  const Supports supports = parse_supports({{"strided", "false"}});
  Case failed = cases_in_pools("paged-attention", kBlockIdsProbe).front();
  Verdict verdict = subject.run(failed, supports);
  const TempDir folder;
  shrink_and_save(subject, failed, supports, folder / "small", verdict);
  EXPECT_LT(std::filesystem::file_size(verdict.shrunk), 1 << 16);
  Case loaded = load_case(verdict.shrunk);
  EXPECT_EQ(kernel.judge(loaded).status, Status::fail);
  loaded.effort.far_block = 0;
  EXPECT_EQ(kernel.judge(loaded).status, Status::pass);
}

TEST(Pool, LackOfMemoryIsNoFailure) {
  PoolKernel kernel([](Case&) { throw std::bad_alloc(); });
  const Verdict verdict = kernel.judge(cases_in_pools("paged-attention", kPool2GbProbe).front());
  EXPECT_EQ(verdict.status, Status::not_run);
  EXPECT_THAT(text_of(verdict), HasSubstr("pool-2gb=false"));
}

TEST(Pool, AnAbsurdOneIsRefused) {
  Case made = cases_in_pools("paged-attention", kPool2GbProbe).front();
  made.effort.far_block = 1 << 30;
  EXPECT_THROW(PoolKernel([](Case&) {}).judge(made), Error);
}

TEST(Pool, SupportsCanWaiveEachKind) {
  Request request = small_request("paged-attention");
  request.supports.waived = {kBlockIdsProbe, kPool2GbProbe, kPool4GbProbe};
  for (const PlannedCase& planned : plan(request)) EXPECT_FALSE(is_pool_probe(planned.probe));
}

}  // namespace
}  // namespace fp8check::testing::pool_test
