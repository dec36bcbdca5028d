// GPUs that have no model, and choosing among those of a machine. None of these needs a GPU.
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>

#include "core/contract.h"
#include "core/profile.h"
#include "run/subjects.h"
#include "tools/command.h"
#include "units/parametric_unit.h"

namespace fp8check::testing::gpus_test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

// A machine whose AMD driver lists made-up GPUs.
class MadeUpGpus : public Command {
 protected:
  void SetUp() override {
    if (!gpus_present().empty()) GTEST_SKIP() << "there is a GPU";
    set("FP8CHECK_SYSFS", path("sys"));
    add_node(0, 0);
  }
  void TearDown() override {
    for (const std::string& name : variables_) unsetenv(name.c_str());
  }

  void set(const std::string& name, const std::string& value) {
    variables_.push_back(name);
    setenv(name.c_str(), value.c_str(), 1);
  }
  void add_node(int node, int version) const {
    const std::string folder = path(fmt::format("sys/class/kfd/kfd/topology/nodes/{}", node));
    std::filesystem::create_directories(folder);
    std::ofstream(folder + "/properties")
        << "simd_count 4\ngfx_target_version " << version << "\nunique_id " << node << '\n';
  }

 private:
  Names variables_;
};

TEST_F(MadeUpGpus, TheVisibleDevicesChooseAmongThem) {
  add_node(2, 90010);
  add_node(9, 90500);
  add_node(10, 120500);
  EXPECT_THAT(gpus_present(), ElementsAre("gfx90a", "gfx950", "gfx1250"));
  EXPECT_THAT([] { Subject::backend("device", "gfx950"); },
              ThrowsMessage<Unavailable>(HasSubstr("pick the gfx950 with HIP_VISIBLE_DEVICES")));
  set("CUDA_VISIBLE_DEVICES", "1");
  EXPECT_THAT(gpus_present(), ElementsAre("gfx950"));
  set("HIP_VISIBLE_DEVICES", "2, 0,7,1");
  EXPECT_THAT(gpus_present(), ElementsAre("gfx1250", "gfx90a"));
  set("ROCR_VISIBLE_DEVICES", "GPU-000000000000000a,1");
  set("HIP_VISIBLE_DEVICES", "1,0");
  EXPECT_THAT(gpus_present(), ElementsAre("gfx950", "gfx1250"));
  set("HIP_VISIBLE_DEVICES", "-1");
  EXPECT_THAT(gpus_present(), IsEmpty());
  EXPECT_THAT([] { Subject::backend("device", ""); },
              ThrowsMessage<Unavailable>(HasSubstr("HIP_VISIBLE_DEVICES=-1")));
}

TEST_F(MadeUpGpus, AHostWithOnlyTheDriverIsToldOfRocmAndOfEmulation) {
  add_node(1, 90500);
  const std::string small = "--kernel blockscale --level quick --shape 2x16x128";
  EXPECT_THAT(expect_status(3, small + " --arch gfx950"),
              AllOf(HasSubstr("ROCm 7"), HasSubstr("ROCM_PATH"), HasSubstr("--backend emulated")));
  EXPECT_THAT(expect_status(3, small + " --arch cpu --backend device"),
              HasSubstr("leave out --arch to use gfx950"));
}

TEST_F(MadeUpGpus, OneThatTheBuiltInKernelLacksIsEmulatedOnRequest) {
  add_node(1, 120500);
  const std::string small = "--kernel blockscale --level quick --shape 2x16x128";
  EXPECT_THAT(expect_status(3, small),
              AllOf(HasSubstr("no code for gfx1250"), HasSubstr("--impl")));
  EXPECT_THAT(expect_status(0, small + " --backend emulated"), HasSubstr("no model of gfx1250"));
}

fp8check_plugin plugin_on(const char* arch) {
  fp8check_plugin plugin{};
  plugin.name = "mine";
  plugin.context = const_cast<char*>(arch);
  plugin.open = [](void* name, fp8check_device* device, char*) {
    std::snprintf(device->arch, sizeof device->arch, "%s", static_cast<const char*>(name));
    return FP8CHECK_OK;
  };
  plugin.run = [](void*, const fp8check_call*, char*) { return FP8CHECK_UNSUPPORTED; };
  return plugin;
}

TEST(AnyGpu, APlugInsGpuDecidesTheArch) {
  EXPECT_EQ(Subject(plugin_on("sm_103"), "").arch(), "sm_103");
  EXPECT_EQ(Subject(plugin_on("gfx90a:sramecc+"), "MI250").arch(), "gfx90a");
  EXPECT_EQ(Subject(plugin_on("xe2"), "cpu").arch(), "cpu");
  for (const char* other : {"sm_100", "cpu"}) {
    EXPECT_THAT([&] { Subject(plugin_on("sm_103"), other); },
                ThrowsMessage<Unavailable>(HasSubstr("give --arch sm_103")));
  }
  EXPECT_THAT([] { Subject(plugin_on("xe2"), ""); },
              ThrowsMessage<Unavailable>(HasSubstr("--arch cpu")));
}

// The realistic inputs for `arch`, with the output of the default unit of `computed_on`.
Case computed_elsewhere(const char* kernel, const char* arch, const char* computed_on) {
  Request request;
  request.kernel = kernel;
  request.arch = computed_on;
  request.level = Level::quick;
  request.shapes = {"16x24x256"};
  const std::vector<PlannedCase> cases = plan(request);
  Case done = reference(std::ranges::find(cases, "realistic", &PlannedCase::probe)->make());
  done.arch = arch;
  return done;
}

TEST(AnyGpu, EveryKnownUnitPassesOnItAndNoneByReplay) {
  for (const char* kernel : {"blockscale", "a8w8", "a16w16", "mma"}) {
    for (const char* known : {"sm_89", "sm_90", "sm_100", "gfx1201"}) {
      for (const char* arch : {"sm_103", "gfx1250"}) {
        SCOPED_TRACE(fmt::format("{} of {} as {}", kernel, known, arch));
        Case done = computed_elsewhere(kernel, arch, known);
        const Verdict verdict = verify(done);
        EXPECT_EQ(verdict.status, Status::pass);
        EXPECT_EQ(verdict.method, Method::bound);
        EXPECT_EQ(verdict.evidence, "assumed");
        Tensor& out = done.tensors.at("out");
        for (int64_t i = 0; i < out.size(); ++i) out.set_value(i, 2 * out.value(i));
        EXPECT_EQ(verify(done).status, Status::fail);
      }
    }
  }
}

TEST(AnyGpu, AProfileOfOneUnitDoesNotFailAnother) {
  const ProbedUnit probed{"mma.sync",
                          {{Dtype::e4m3fn, Dtype::e4m3fn, false}},
                          100'000,
                          as_parametric(find_arch("sm_89").fp8_unit())};
  const auto judged = [&](const char* computed_on, const char* unit) {
    Case done = computed_elsewhere("mma", "sm_103", computed_on);
    done.profile = std::make_shared<Profile>("sm_103", RanOn::device, "", std::vector{probed});
    done.keys["unit"] = unit;
    return verify(done);
  };
  EXPECT_EQ(judged("sm_89", "any").method, Method::replay);
  EXPECT_EQ(judged("sm_100", "any").status, Status::pass);
  EXPECT_EQ(judged("sm_100", "tcgen05").status, Status::pass);
  EXPECT_EQ(judged("sm_100", "mma.sync").status, Status::fail);
}

}  // namespace
}  // namespace fp8check::testing::gpus_test
