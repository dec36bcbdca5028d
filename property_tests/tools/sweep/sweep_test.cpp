// `sweep` and `merge`. property_tests/python/test_sweep.py has subjects that pick their kernels.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "run/subjects.h"
#include "tools/command.h"

namespace fp8check::testing::sweep_test {
namespace {

using nlohmann::json;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr const char* kTable =
    "gfx,M,N,K,kernelName\n"
    "gfx950,2,16,128,narrow\n"
    "gfx950,5,16,128,narrow\n"
    "gfx942,3,16,128,narrow\n"
    "gfx950,16,16,128,narrow\n"
    "gfx950,1,32,256,wide\n"
    "gfx950,2,16,128,narrow\n";

class Sweep : public Command {
 protected:
  [[nodiscard]] std::string sweep(const std::string& text = kTable) const {
    return fmt::format("sweep {} --arch gfx950 ", written("a8w8_blockscale_tuned_gemm.csv", text));
  }

  static json report_of(int status, const std::string& arguments) {
    const Finished finished = run_fp8check(arguments + " --json -");
    EXPECT_EQ(finished.status, status) << arguments << '\n' << finished.out << finished.err;
    return json::parse(finished.out);
  }

  static std::vector<json> each(const json& report, const char* field) {
    std::vector<json> values;
    for (const json& one : report.at("cases")) values.push_back(one.at(field));
    return values;
  }

  // Returns the path of its report.
  [[nodiscard]] std::string shard(const std::string& arguments, int index, int count,
                                  const std::string& suffix = "") const {
    const std::string report = path(fmt::format("{}-of-{}{}.json", index, count, suffix));
    run_fp8check(fmt::format("{} --shard {}/{} --json {}", arguments, index, count, report));
    return ' ' + report;
  }
};

TEST_F(Sweep, ListsEveryRowAndRunsNothing) {
  const json listed = report_of(0, sweep() + "--list --plugin absent.so");
  EXPECT_THAT(each(listed, "kernel"), ::testing::Each("blockscale"));
  ASSERT_EQ(listed["cases"].size(), 6);
  EXPECT_EQ(listed["cases"][4]["shape"], json({1, 32, 256}));
  EXPECT_THAT(listed["warnings"].dump(), HasSubstr(".csv:7: a duplicate of line 2"));
  EXPECT_THAT(each(report_of(0, sweep("M,N,K\n4,16,128") + "--list --between"), "shape"),
              ElementsAre(json({4, 16, 128}), json({3, 16, 128})));
  EXPECT_THAT(expect_status(0, sweep("M,N,K,kernelId,us\n1,2,3,0,1.5\n1,2,3,0,1.6") + "--list"),
              HasSubstr("aiter cannot load a table with both"));
}

TEST_F(Sweep, RefusesBadInputBeforeItRuns) {
  expect_refusal(sweep("M,N,K\n1,16,128\n2,16\n") + "--backend emulated", "gemm.csv:3: the header");
  expect_refusal(sweep() + "--backend emulated --set out_dtype=f17", "f17");
  expect_refusal(sweep() + "--backend emulated --case other", "--list");
  expect_refusal("sweep " + path("absent.csv"), "absent.csv");
  for (const char* shard : {"0/3", "4/3", "1", "1/0", "1/3x"}) {
    expect_refusal(sweep() + "--list --shard " + shard, "must be I/N");
  }
}

TEST_F(Sweep, EmulatesOnlyWhenToldTo) {
  if (!gpus_present().empty()) GTEST_SKIP() << "there is a GPU";
  EXPECT_THAT(expect_status(3, sweep()), HasSubstr("needs a gfx950 GPU"));
}

TEST_F(Sweep, JudgesTheRowsOfItsGpuAndCountsTheOthers) {
  const json report = report_of(0, sweep() + "--backend emulated");
  EXPECT_THAT(each(report, "verdict"),
              ElementsAre("pass", "pass", "skipped", "pass", "pass", "pass"));
  EXPECT_THAT(report["warnings"][0].dump(), HasSubstr("at their shapes alone"));
  // Each kernel meets every probe once, and each row two.
  const std::vector<json> elements = each(report, "elements");
  EXPECT_EQ(elements[1], 2 * 5 * 16);
  EXPECT_GT(elements[3], 8 * 16 * 16);
  EXPECT_GT(elements[4], 8 * 1 * 32);

  const std::string other = sweep("gfx,M,N,K\ngfx942,1,16,128") + "--backend emulated";
  EXPECT_THAT(expect_status(3, other), HasSubstr("with every case skipped"));
  expect_status(0, other + " --shapes-only");
}

TEST_F(Sweep, RunsEachKindOfTable) {
  const std::string tables = fmt::format(
      "{} {} {} {} '{}'", written("a8w8_untuned_gemm.csv", "M,N,K,q_dtype_w\n2,16,64,torch.int8"),
      written("bf16_untuned_batched_gemm.csv", "B,M,N,K\n2,2,16,64"),
      written("fmoe.csv", "token,model_dim,inter_dim,expert,topk\n1,128,128,2,1\n1,128,96,2,1"),
      written("gfx950-GEMM-A8W8-N=16-K=64.json", R"({"M_LEQ_4": {}})"),
      written("N=16,K=128,device_name=MI355X,dtype=fp8_w8a8,block_shape=[128,128].json",
              R"({"2": {}})"));
  const json report = report_of(0, "sweep --arch gfx950 --backend emulated " + tables);
  EXPECT_THAT(each(report, "kernel"),
              ElementsAre("blockscale", "a8w8", "a16w16", "moe", "moe", "a8w8"));
  const std::vector<json> shapes = each(report_of(0, "sweep --list " + tables), "shape");
  EXPECT_EQ(shapes.at(1), json({2, 16, 64}));
  EXPECT_EQ(shapes.at(2), json({1, 256, 128}));
  // No row is judged at another shape than its own.
  EXPECT_THAT(each(report, "verdict"),
              ElementsAre("pass", "pass", "pass", "pass", "skipped", "pass"));
}

TEST_F(Sweep, AWrongRowIsNamedAndRepeats) {
  const std::string command = sweep() + unruly("wrong");
  const json report = report_of(1, command);
  EXPECT_THAT(each(report, "verdict"),
              ElementsAre("pass", "fail", "skipped", "pass", "pass", "pass"));
  EXPECT_THAT(expect_status(1, command), HasSubstr("a8w8_blockscale_tuned_gemm.csv:3 narrow"));
  const std::string repeat = report["cases"][1]["repeat"];
  EXPECT_THAT(each(report_of(1, repeat.substr(repeat.find(" sweep ")) + " --failures ''"), "name"),
              ElementsAre("a8w8_blockscale-gfx950-5x16x128"));
}

TEST_F(Sweep, ThreeShardsMergedEqualOneRun) {
  const std::string model = written("config.json", R"({"hidden_size": 8, "intermediate_size": 8,
      "num_attention_heads": 1})");
  const std::string command = fmt::format("{} {} {}", sweep(), model, unruly("wrong"));
  const std::string reports = shard(command, 3, 3) + shard(command, 1, 3) + shard(command, 2, 3);
  const json whole = report_of(1, command);
  EXPECT_EQ(whole["cases"].size(), 6 + 9 + 1);  // the last says that no layer was judged
  EXPECT_EQ(report_of(1, "merge" + reports), whole);
}

TEST_F(Sweep, ShardsAreBalancedByWork) {
  std::string table = "M,N,K\n4096,4096,1024\n";
  for (int m = 505; m < 513; ++m) table += fmt::format("{},4096,1024\n", m);
  const std::string command = sweep(table) + "--list --level thorough --shard ";
  EXPECT_LE(report_of(0, command + "1/2")["cases"].size(), 2);
  EXPECT_GE(report_of(0, command + "2/2")["cases"].size(), 7);
}

TEST_F(Sweep, MergeRefusesMissingAndMismatchedShards) {
  const std::string options = "--backend emulated --level quick ";
  const std::string command = sweep("M,N,K\n1,16,128\n2,16,128\n") + options;
  const std::string first = shard(command, 1, 2);
  const std::string second = shard(command, 2, 2);
  expect_status(0, "merge" + first + second);
  expect_refusal("merge" + first, "missing shard 2/2");
  expect_refusal("merge" + first + first, "both shard 1/2");
  expect_refusal("merge" + first + shard(command, 2, 3), "different sweeps");
  expect_refusal("merge" + first + shard(command + "--seed 2", 2, 2, "-seed"), "different sweeps");
  expect_refusal("merge" + first + shard(command + "--set out_dtype=f16", 2, 2, "-f16"),
                 "different sweeps");
  expect_refusal(
      "merge" + first + shard(sweep("M,N,K\n1,16,128\n3,16,128\n") + options, 2, 2, "-3"),
      "different sweeps");
  expect_refusal("merge" + first + ' ' + written("cut.json", R"({"schema": 1, "cas)"), "cut.json");

  json emptied = json::parse(read_text(second.substr(1)));
  emptied["cases"].clear();
  emptied["verdict"] = "not-run";
  expect_refusal("merge" + first + ' ' + written("emptied.json", emptied.dump()),
                 "hold 1 cases, but the sweep has 2");
}

}  // namespace
}  // namespace fp8check::testing::sweep_test
