// The line "passes with --set ...", on each way into the command. The plug-in rounds to nearest, so
// it fails a contract that demands truncation.
#include <fmt/format.h>

#include "core/contract.h"
#include "selftest/selftest.h"
#include "tools/command.h"

namespace fp8check::testing::freedoms_test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

const Keys kNearest{{"out_rounding", "nearest-even"}};

class PassingKeys : public Command {
 protected:
  // Of a command that must exit 1. It has no keys if the report names none.
  [[nodiscard]] PassesWith found_by(const std::string& arguments,
                                    const std::string& file = "report.json") const {
    const std::string said = expect_status(1, fmt::format("{} --json {}", arguments, path(file)));
    const std::optional<PassesWith> found = report_in(file).passes_with;
    EXPECT_EQ(said.find("passes with --set") != std::string::npos, found.has_value()) << said;
    return found.value_or(PassesWith{});
  }

  static std::string truncating() {
    return " --kernel blockscale --arch cpu --level quick --shape 12x16x256"
           " --set out_rounding=toward-zero ";
  }

  // The reference's outputs under some keys, in a file that does not state them.
  [[nodiscard]] std::string dump(const Request& request, const std::string& probe,
                                 const std::string& name = "case") const {
    Case filled = reference(case_of_kind(request, probe));
    for (const auto& entry : request.keys) filled.keys.erase(entry.first);
    filled.notes.clear();
    return saved(filled, name);
  }
};

TEST_F(PassingKeys, AWholeCheckIsRunAgain) {
  const PassesWith found = found_by(truncating() + unruly("none"));
  EXPECT_EQ(found.keys, kNearest);
  EXPECT_TRUE(found.whole);
  expect_status(0, fmt::format("--kernel blockscale --arch cpu --level quick --shape 12x16x256 {} "
                               "--set out_rounding=nearest-even --json {}",
                               unruly("none"), path("again.json")));
  EXPECT_EQ(found.cases, std::ssize(report_in("again.json").cases));
}

TEST_F(PassingKeys, APartOfACheckSaysThatItIsOne) {
  for (const char* part : {"--fail-fast", "--case blockscale-ties-a-12x16x256"}) {
    const PassesWith found = found_by(truncating() + unruly("none") + part);
    EXPECT_EQ(found.keys, kNearest) << part;
    EXPECT_FALSE(found.whole) << part;
    EXPECT_EQ(found.cost.value_or(KeyCost{}).name, "blockscale-realistic-12x16x256") << part;
  }
}

TEST_F(PassingKeys, AnotherFaultOrACrashLeavesNone) {
  for (const char* mischief : {"wrong", "abort"}) {
    EXPECT_TRUE(found_by(truncating() + "--shape 5x16x128" + unruly(mischief)).keys.empty());
  }
}

TEST_F(PassingKeys, KnownFailuresNeedNoKeyAndAskForNone) {
  const auto knowing = [&](const std::string& pattern) {
    return fmt::format("{} --shape 5x16x128 {} --known-failures {}", truncating(), unruly("wrong"),
                       written("known.txt", "version 1\n" + pattern + " flaky\n"));
  };
  EXPECT_EQ(found_by(knowing("*-5x16x128*")).keys, kNearest);
  EXPECT_THAT(expect_status(0, knowing("*")), Not(HasSubstr("passes with")));
}

TEST_F(PassingKeys, FilesAreRunAgain) {
  expect_status(0, "gen" + truncating() + "--out " + path("cases"));
  for (const char* files : {"cases", "cases/blockscale-ties-a-12x16x256.safetensors"}) {
    EXPECT_EQ(found_by("run " + path(files) + unruly("none")).keys, kNearest) << files;
  }
}

TEST_F(PassingKeys, AFolderOfDumpsNeedsOneSetOfKeys) {
  const Keys keys{{"out_rounding", "toward-zero"}};
  const Request request = request_for("a8w8", "sm_90", {"24x64x256"}, keys);
  std::filesystem::create_directory(path("dumps"));
  std::ignore = dump(request, "ties-a", "dumps/ties");
  const PassesWith one = found_by("verify " + dump(request, "realistic", "dumps/realistic"));
  EXPECT_EQ(one.keys, keys);
  // Errors are uniform over one ULP from zero, and not over one ULP around it.
  const KeyCost cost = one.cost.value_or(KeyCost{});
  EXPECT_NEAR(cost.error / cost.reference_error, 2, 0.3);
  EXPECT_EQ(found_by("verify " + path("dumps")).cases, 2);
  std::ignore = dump(request_for("a8w8", "sm_90", {"24x64x256"}), "ties-b", "dumps/nearest");
  EXPECT_NE(found_by("verify " + path("dumps")).keys, keys);
}

// The worst-case limit of narrow partials would cover it.
TEST_F(PassingKeys, AreNoExcuseForAFewLargeErrors) {
  Case filled =
      reference(case_of_kind(request_for("a8w8", "gfx950", {"128x64x4096"}), "realistic"));
  Tensor& out = filled.tensors.at("out");
  for (int64_t i = 0; i < 64; ++i) out.set_value(i, 1.5 * out.value(i));
  EXPECT_TRUE(found_by("verify " + saved(filled)).keys.empty());
  expect_status(0, "verify --set partials=bf16 " + saved(filled));
}

TEST_F(PassingKeys, AreNoExcuseForALostTerm) {
  Case made = case_of_kind(request_for("a8w8", "gfx950", {"64x64x4096"}), "realistic");
  for (const int64_t lost : {1, 3}) {
    Case without_last = made;
    Tensor& a = without_last.tensors["a"] = clone(made.tensors.at("a"));
    for (int64_t i = 0; i < 64 * lost; ++i) a.set_code((i / lost + 1) * 4096 - 1 - i % lost, 0);
    made.tensors["out"] = reference(without_last).tensors.at("out");
    EXPECT_EQ(verify(made).diagnosis, Names{"k-tail-dropped"}) << lost;
    EXPECT_TRUE(found_by("verify " + saved(made)).keys.empty()) << lost;
    expect_status(0, "verify --set partials=bf16 " + saved(made));
  }
}

// Weights of 4 bits cost a few percent, and an output of 8 bits a sixth of a percent.
TEST(CostOfKeys, IsMeasuredFromAttentionWithFineWeights) {
  const auto error_with = [](const char* weights) {
    const Request request =
        request_for("attention", "sm_90", {"1x8x130x2x1x64"}, {{"p_dtype", weights}});
    return find_operation("attention")
        .relative_error(reference(case_of_kind(request, "realistic")));
  };
  EXPECT_NEAR(error_with("e4m3"), 0.02, 0.015);
  EXPECT_NEAR(error_with("bf16"), 0.002, 0.001);
}

TEST_F(PassingKeys, OtherOperationsHaveThemToo) {
  const std::vector<std::tuple<const char*, const char*, Keys>> dumps{
      {"moe", "activation", {{"gate_up", "f32"}}},
      {"linear", "realistic", {{"dequantize", "bf16"}}},
      {"a8w8", "ties-a", {{"out_rounding", "toward-zero"}}}};
  for (const auto& [kernel, probe, keys] : dumps) {
    const std::string file = dump(request_for(kernel, "sm_90", {}, keys), probe);
    EXPECT_EQ(found_by("verify " + file).keys, keys) << kernel;
  }
}

TEST_F(PassingKeys, ASweepRunsItsFailedRowsAgain) {
  const std::string sweep =
      fmt::format("sweep {} --arch gfx950 --set out_rounding=toward-zero {}",
                  written("a8w8_blockscale_tuned_gemm.csv",
                          "gfx,cu_num,M,N,K,libtype,kernelId,splitK,us,kernelName\n"
                          "gfx950,256,4,16,256,ck,0,0,1,x\ngfx950,256,8,16,256,ck,0,0,1,y\n"),
                  unruly("none"));
  for (const char* shard : {"1", "2"}) {
    const PassesWith found = found_by(fmt::format("{} --shard {}/2", sweep, shard), shard);
    EXPECT_EQ(found.keys, kNearest);
    EXPECT_FALSE(found.whole);
  }
  EXPECT_EQ(found_by(fmt::format("merge {} {}", path("1"), path("2"))).keys, kNearest);
  Report unexplained = report_in("2");
  unexplained.passes_with.reset();
  const std::string file = written("2", unexplained.to_json());
  EXPECT_TRUE(found_by(fmt::format("merge {} {}", path("1"), file)).keys.empty());
}

TEST(PassingKeysOfAKernel, AreNoneThatItRefusesWhereItFailed) {
  const auto found = [](bool refuses) {
    // It truncates where M is 12, and otherwise does as it is told.
    Tampered kernel("gfx950", [&](const fp8check_call& call, const Tampered::Kernel& run) {
      Case given = views_of(call);
      Tensor out = given.tensors.at("out");
      if (out.shape()[0] != 12) return run(call);
      if (refuses && key_is(given, "out_rounding", "toward-zero")) return FP8CHECK_UNSUPPORTED;
      given.tensors.erase("out");
      given.keys["out_rounding"] = "toward-zero";
      const Tensor truncated = reference(given).tensors.at("out");
      for (int64_t i = 0; i < out.size(); ++i) out.set_code(i, truncated.code(i));
      return FP8CHECK_OK;
    });
    const Request request = request_for("a8w8", "gfx950", {"12x8x64", "4x8x64"});
    return check(request, kernel.subject()).passes_with.has_value();
  };
  EXPECT_TRUE(found(false));
  EXPECT_FALSE(found(true));
}

}  // namespace
}  // namespace fp8check::testing::freedoms_test
