// Golden sets: ours, and a vendor's own.
#include <fmt/format.h>

#include <csignal>

#include "io/file.h"
#include "tools/command.h"

namespace fp8check::testing::golden_test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;

constexpr const char* kMma = "set/computed/mma-sm_90.safetensors";
constexpr const char* kOwnCase =
    "--kernel blockscale --arch cpu --shape 64x256x1024 --case blockscale-realistic-64x256x1024";

class Golden : public Command {
 protected:
  [[nodiscard]] std::string regen() const { return "golden regen --dir " + path("set") + " "; }
  [[nodiscard]] std::string check() const { return "golden check --dir " + path("set") + " "; }
  [[nodiscard]] std::string regen_mma() const { return regen() + "--kernel mma --arch sm_90"; }

  [[nodiscard]] Keys contents() const {
    Keys all;
    for (const auto& file : fs::recursive_directory_iterator(path("set"))) {
      if (file.is_regular_file()) all[file.path()] = read_text(file);
    }
    return all;
  }

  // As an earlier release might have left it.
  void move_one_element_by_3_ulp() const {
    Case old = load_case(path(kMma));
    old.tensors["out"].set_code(2, old.tensors["out"].code(2) + 3);
    save_case(old, path(kMma));
  }
};

TEST_F(Golden, OursHold) {
  expect_status(0, "golden check --dir " + (source_dir() / "golden").string());
}

TEST_F(Golden, RegeneratesOursByteForByte) {
  EXPECT_THAT(expect_status(0, regen() + "--threads 1"), HasSubstr("added computed/"));
  const std::vector<fs::path> ours = safetensors_in(source_dir() / "golden/computed");
  EXPECT_EQ(ours.size(), safetensors_in(path("set/computed")).size());
  for (const fs::path& file : ours) {
    EXPECT_TRUE(read_text(file) == read_text(path("set/computed" / file.filename()))) << file;
  }
  EXPECT_EQ(expect_status(0, regen() + "--threads 7 --arch sm_90"), "nothing changed\n");
}

TEST_F(Golden, SeesDamage) {
  expect_status(0, regen() + "--kernel mma");
  fs::rename(path("set/computed/mma-sm_89.safetensors"), path("set/computed/new.safetensors"));
  move_one_element_by_3_ulp();
  EXPECT_THAT(expect_status(1, check()), AllOf(HasSubstr("but missing"), HasSubstr("have changed"),
                                               HasSubstr("not in the manifest")));
  write_file(path("set/manifest.json"), {R"({"version": 1, "fnv1a64": {"../x": ""}})"});
  expect_refusal(check(), "no file of the set");
}

TEST_F(Golden, SaysWhatMovedAndHowFar) {
  expect_status(0, regen_mma());
  const Keys fresh = contents();
  move_one_element_by_3_ulp();
  EXPECT_THAT(expect_status(0, regen_mma()),
              ContainsRegex("changed computed/mma-sm_90.safetensors: 1 of [0-9]+ elements of 'out' "
                            "moved, by up to 3 ULP"));
  EXPECT_TRUE(contents() == fresh);
}

TEST_F(Golden, NeverOverwritesACapture) {
  const Case captured = capture("mma-wgmma-e4m3-e4m3-s0");
  fs::create_directories(path("set/captures"));
  const std::string bytes = read_text(saved(captured, "set/captures/own"));
  EXPECT_THAT(expect_status(0, regen_mma()), HasSubstr("added captures/own"));
  EXPECT_TRUE(read_text(path("set/captures/own.safetensors")) == bytes);

  // Not even one that lies where computed values belong.
  save_case(captured, path(kMma));
  const Keys before = contents();
  expect_refusal(regen_mma(), "on a GPU");
  EXPECT_TRUE(contents() == before);
}

// A limit on the size of files stands for the disk.
TEST_F(Golden, AFullDiskChangesNothing) {
  expect_status(0, regen_mma());
  move_one_element_by_3_ulp();
  const Keys before = contents();
  EXPECT_EQ(finish(start(regen() + "--kernel mma", "ulimit -f 2")), 2);
  EXPECT_THAT(read_text(path("log")), HasSubstr("cannot write"));
  EXPECT_TRUE(contents() == before);
}

TEST_F(Golden, AKillChangesNothing) {
  expect_status(0, regen_mma());
  const std::string record = regen() + three_cases("hang");
  const Keys before = contents();
  const pid_t id = start(record);
  EXPECT_TRUE(eventually([&] { return !read_text(path("log")).empty(); }));
  expect_refusal(regen_mma(), "another `golden regen`");
  kill(id, SIGKILL);
  EXPECT_EQ(finish(id), -SIGKILL);
  EXPECT_GT(contents().size(), before.size());  // the first case was staged
  expect_status(0, check());
  expect_status(0, regen_mma());
  EXPECT_TRUE(contents() == before);
}

TEST_F(Golden, ShowsWhenAVendorsKernelMovesABit) {
  expect_status(0, regen() + kOwnCase + unruly(""));
  expect_status(0, check() + unruly(""));
  EXPECT_THAT(expect_status(3, check()), HasSubstr("no kernel was run"));
  EXPECT_THAT(
      expect_status(1, check() + unruly("backwards")),
      AllOf(ContainsRegex("[0-9]+ of 16384 elements of 'out' moved, by up to [0-9]+ ULP"),
            HasSubstr("the new output is right too"), HasSubstr("recorded with compiler 1.0"),
            HasSubstr("now run with compiler 2.0")));
  EXPECT_THAT(expect_status(0, regen() + unruly("backwards")), HasSubstr("changed recorded/"));
  expect_status(0, check() + unruly("backwards"));
  expect_refusal(regen() + "--backend emulated", "never replace");
}

TEST_F(Golden, RecordsNoWrongKernel) {
  EXPECT_THAT(expect_status(1, regen() + three_cases("wrong")), HasSubstr("Nothing was written"));
  EXPECT_THAT(contents(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace fp8check::testing::golden_test
