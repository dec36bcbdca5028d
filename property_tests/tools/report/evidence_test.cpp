// `verify` and `merge` pass only what is whole, fresh and of one kernel.
#include <fmt/format.h>

#include <fstream>

#include "io/file.h"
#include "support/paths.h"
#include "tools/command.h"

namespace fp8check::testing::evidence_test {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::Not;

constexpr const char* kSmall = "--kernel blockscale --arch cpu --level quick --shape 4x16x256";

class Evidence : public Command {
 protected:
  // As a user's program would fill in the files of `gen`.
  [[nodiscard]] std::vector<fs::path> filled(const std::string& folder,
                                             const std::function<void(Case&)>& before = {}) const {
    expect_status(0, fmt::format("gen {} --out {}", kSmall, path(folder)));
    const std::vector<fs::path> files = safetensors_in(path(folder));
    for (const fs::path& file : files) {
      Case loaded = load_case(file);
      if (before) before(loaded);
      loaded.tensors["out"] = reference(loaded).tensors.at("out");
      save_case(loaded, file);
    }
    return files;
  }
};

TEST_F(Evidence, AnEmptyOptionIsRefused) {
  for (const char* option : {"--plugin", "--checkpoint", "--profile", "--impl"}) {
    expect_refusal(fmt::format("{} {} ''", kSmall, option), option);
  }
  expect_refusal("golden check --plugin ''", "--plugin is empty");

  const std::string junit = fmt::format("{} --junit {}", kSmall, path("r.xml"));
  expect_status(0, junit);
  expect_refusal(junit + " --plugin ''", "--plugin is empty");
  EXPECT_THAT(read_text(path("r.xml")), HasSubstr(R"(name="verdict" value="not-run")"));
}

TEST_F(Evidence, VerifyNoticesInputsThatWereChanged) {
  const auto files = filled("cases", [](Case& loaded) {
    Tensor& scale = loaded.tensors.at("a_scale");
    scale.set_code(0, scale.code(0) & 0xFFFF0000);
  });
  EXPECT_THAT(expect_status(3, "verify " + path("cases")),
              HasSubstr("'a_scale' are not those that `gen` wrote"));
  expect_status(3, "verify " + path("cases/blockscale-realistic-4x16x256.safetensors"));
}

TEST_F(Evidence, VerifyNoticesMissingFilesButJudgesOneAlone) {
  const auto files = filled("cases");
  const std::string two = fmt::format("verify {} {}", files[0].string(), files[1].string());
  EXPECT_THAT(expect_status(0, "verify " + path("cases")), HasSubstr("scope: level quick;"));
  EXPECT_THAT(expect_status(0, two), HasSubstr("only the cases that were named"));

  fs::create_directory(path("cases/sorted"));
  fs::rename(files.back(), path("cases/sorted/last.safetensors"));
  expect_status(0, "verify " + path("cases"));

  fs::remove_all(path("cases/sorted"));
  const std::string missing =
      fmt::format("only {} of the {} files", files.size() - 1, files.size());
  EXPECT_THAT(expect_status(3, "verify " + path("cases")), HasSubstr(missing));
  expect_status(3, "verify " + path("cases") + "/*.safetensors");
  expect_status(0, "verify " + files[0].string());

  // Another kernel's whole set does not make up for it.
  EXPECT_FALSE(filled("cases/other").empty());
  expect_status(3, "verify " + path("cases"));
  expect_status(3, fmt::format("verify {0}/other/*.safetensors {0}/*.safetensors", path("cases")));
}

TEST_F(Evidence, InputsDoNotStandInForOutputsThatAreMissing) {
  expect_status(0, fmt::format("gen {} --out {}", kSmall, path("cases")));
  const std::vector<fs::path> files = safetensors_in(path("cases"));
  for (fs::path file : {files[0], files[1]}) {
    const Case done = reference(load_case(file));
    save_case(done, file.replace_extension(".out.safetensors"));
  }
  expect_status(3, "verify " + path("cases") + "/*.out.safetensors");
}

TEST_F(Evidence, TheReferencesOwnOutputIsNamedAsSuch) {
  expect_status(0,
                fmt::format("reference {} --out {}", saved(right_case()), path("r.safetensors")));
  EXPECT_THAT(expect_status(0, "verify " + path("r.safetensors")),
              AllOf(HasSubstr("Your own kernel was not tested"), Not(HasSubstr("elsewhere"))));
}

TEST_F(Evidence, RecordingsAloneTestNoKernel) {
  const std::string set = fmt::format("--dir {} ", path("mine"));
  expect_status(0, fmt::format("golden regen {} {} {}", set, kSmall, unruly("")));
  EXPECT_THAT(expect_status(3, "golden check " + set), HasSubstr("no kernel was run"));
  EXPECT_EQ(check_golden(path("mine")).status(), Status::not_run);
  expect_status(0, "golden check " + set + unruly(""));
}

TEST_F(Evidence, MergeRefusesAResultThatIsGivenTwice) {
  const auto report = [&](const std::string& name, const std::string& options) {
    expect_status(0, fmt::format("{} {} --json {}", kSmall, options, path(name)));
    return path(name) + ' ';
  };
  const std::string whole = report("whole.json", "");
  expect_refusal("merge " + whole + whole, "give each result once");
  expect_refusal("merge " + whole + report("one.json", "--case blockscale-positions-4x16x256"),
                 "give each result once");
  const std::string failed = path("failed.json");
  expect_status(1, three_cases("wrong") + " --json " + failed);
  expect_refusal("merge --json " + failed + ' ' + whole, "not of an earlier merge");
  EXPECT_EQ(report_in("failed.json").status(), Status::fail);
  for (int i = 0; i < 2; ++i) expect_status(0, "merge --json " + path("all.json") + ' ' + whole);

  for (const char* folder : {"one", "two"}) {
    fs::create_directory(path(folder));
    const std::string dump = saved(right_case(), fmt::format("{}/dump", folder));
    expect_status(0, fmt::format("verify {} --json {}.json", dump, path(folder)));
  }
  expect_status(0, fmt::format("merge {}.json {}.json", path("one"), path("two")));
  expect_status(0, "merge " + whole + report("f16.json", "--set out_dtype=f16") +
                       report("seed.json", "--seed 2"));
}

TEST_F(Evidence, MergeRefusesShardsOfAnotherBuildOfAPlugin) {
  const std::string table =
      written("a8w8_blockscale_untuned_gemm.csv", "M,N,K\n4,16,256\n8,16,256\n");
  fs::copy_file(build_dir() / "libfp8check-example.so", path("mine.so"));
  const auto shard = [&](int index) {
    expect_status(0,
                  fmt::format("sweep {0} --arch cpu --plugin {1} --shard {2}/2 --json {3}", table,
                              path("mine.so"), index, path(fmt::format("{}.json", index))));
  };
  const std::string merge = fmt::format("merge {} {}", path("1.json"), path("2.json"));
  shard(1);
  shard(2);
  expect_status(0, merge);
  std::ofstream(path("mine.so"), std::ios::app) << "rebuilt";
  expect_refusal(merge, "stale");
  shard(1);
  expect_refusal(merge, "different builds");
  shard(2);
  expect_status(0, merge);
}

TEST_F(Evidence, MergeGoesByItsOwnKnownFailures) {
  expect_status(
      0, fmt::format("{} --known-failures {} --json {}", three_cases("wrong"),
                     written("old.txt", "# CR alone ends a line\r*-5x16x256\r"), path("r.json")));
  expect_status(0, "merge " + path("r.json"));
  expect_status(1, fmt::format("merge {} --known-failures {}", path("r.json"),
                               written("new.txt", "version 1\n")));
}

TEST_F(Evidence, RunningOutOfMemoryIsNeverBadUsage) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer needs more address space than the limit leaves";
#endif
  EXPECT_EQ(finish(start("--kernel rmsnorm --arch cpu --shape 2147483647x1 --threads 1",
                         "ulimit -v 2000000")),
            3);
  EXPECT_THAT(read_text(path("log")), HasSubstr("out of memory"));
}

TEST_F(Evidence, ALimitOnTheSizeOfFilesDoesNotStopTheWorker) {
  EXPECT_EQ(finish(start(three_cases(""), "ulimit -f 64")), 0) << read_text(path("log"));
}

// These files were written by version 0.1.0.
TEST_F(Evidence, FilesOfTheFirstReleaseStillOpen) {
  const fs::path old = source_dir() / "property_tests/tools/report/release-0.1.0";
  const std::string merge = fmt::format("merge {0}/shard-1.json {0}/shard-2.json", old.string());
  EXPECT_THAT(expect_status(1, merge), HasSubstr("3 cases: 1 failed, 1 passed, 1 skipped"));
  const auto with_known = [&](const std::string& faults) {
    return fmt::format("{} --known-failures {}", merge, written("known.txt", "*x320 " + faults));
  };
  expect_status(1, with_known("fault=tail-scale"));
  expect_status(0, with_known("fault=tail-scale fault=out-of-bounds"));

  const Case loaded = load_case(old / "quant-group-positions-14x13.safetensors");
  EXPECT_THAT(loaded.optional, HasSubstr("not a multiple of the group"));
  EXPECT_TRUE(loaded.effort.far_strides);
  save_case(loaded, path("again.safetensors"));
  EXPECT_EQ(read_text(path("again.safetensors")),
            read_text(old / "quant-group-positions-14x13.safetensors"));
}

// ---- Nothing of the user's is overwritten

TEST_F(Evidence, AReportReplacesOnlyAReport) {
  const std::string table = written("a8w8_blockscale_untuned_gemm.csv", "M,N,K\n4,16,256\n");
  Case mine = right_case();
  mine.notes["source"] = "my kernel";
  const std::string dump = saved(mine);
  const std::string other = saved(right_case(), "other");
  for (const std::string& file : {table, dump, written("package.json", R"({"name": "mine"})")}) {
    const std::string before = read_text(file);
    for (const char* option : {"--json", "--junit", "--html", "--summary"}) {
      expect_refusal(fmt::format("verify {} {} {}", option, file, other),
                     "will not write to " + file);
    }
    expect_refusal(fmt::format("sweep --list --json {} {}", file, table), "will not write");
    expect_refusal(fmt::format("verify --json {}", file), "paths");
    expect_refusal(fmt::format("reference {} --out {}", other, file), "will not write");
    expect_refusal(fmt::format("probe --arch h100 --backend emulated --out {}", file),
                   "will not write");
    EXPECT_EQ(read_text(file), before);
  }
  const std::string reports = fmt::format("verify {} --json {} --junit {} --html {}", dump,
                                          written("r.json", ""), path("r.xml"), path("r.html"));
  expect_status(0, reports);
  expect_status(0, reports);
  expect_refusal(fmt::format("merge {0} --json {0}", path("r.json")), "an input of this command");
  EXPECT_EQ(report_in("r.json").status(), Status::pass);
}

TEST_F(Evidence, ReferenceReplacesItsOwnOutputsAlone) {
  Case inputs = right_case();
  inputs.tensors.erase("out");
  const std::string file = saved(inputs);
  const std::string in_place = fmt::format("reference {0} --out {0}", file);
  expect_status(0, in_place);
  expect_status(0, in_place);
  Case mine = load_case(file);
  mine.tensors.at("out").set_code(0, 0x1234);
  save_case(mine, file);
  expect_refusal(in_place, "it holds a kernel's outputs");
}

TEST_F(Evidence, GenReplacesNoOutputAndNoPartOfAnotherSet) {
  const std::string gen = fmt::format("gen {} --out {}", kSmall, path("cases"));
  expect_status(0, gen + " --shape 5x16x256");
  expect_status(0, gen + " --shape 5x16x256");
  expect_refusal(gen, "the cases of another `gen`");

  const std::string first = safetensors_in(path("cases")).front();
  Case renamed = load_case(first);
  renamed.tensors["y"] = renamed.tensors.at("a");
  save_case(renamed, first);
  expect_refusal(gen + " --shape 5x16x256", "it holds a kernel's outputs");

  fs::remove_all(path("cases"));
  const auto files = filled("cases");
  fs::remove(files.front());
  expect_refusal(gen, "it holds a kernel's outputs");
  EXPECT_FALSE(fs::exists(files.front()));
  EXPECT_TRUE(load_case(files.back()).tensors.contains("out"));
  expect_status(0, fmt::format("{} --case {}", gen, files.front().stem().string()));
}

}  // namespace
}  // namespace fp8check::testing::evidence_test
