#include "tools/command.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "io/file.h"
#include "run/subjects.h"

namespace fp8check::testing::command_test {
namespace {

namespace fs = std::filesystem;
using ::testing::HasSubstr;

constexpr const char* kSmall = "--kernel blockscale --arch gfx950 --shape 3x130x400 ";

TEST_F(Command, SaysWhatWasTestedAndWhere) {
  const std::string said = expect_status(0, std::string(kSmall) + "--backend emulated");
  EXPECT_THAT(said, HasSubstr("PASS: fp8check's built-in kernel: blockscale for gfx950, emulated"));
  EXPECT_THAT(said, HasSubstr("Your own kernel was not tested"));
  EXPECT_LT(std::count(said.begin(), said.end(), '\n'), 20);
}

TEST_F(Command, NeverFallsBackFromADevice) {
  if (!gpus_present().empty()) GTEST_SKIP() << "there is a GPU";
  EXPECT_THAT(expect_status(3, std::string(kSmall) + "--backend device --json " + path("r.json")),
              HasSubstr("needs a gfx950 GPU"));
  EXPECT_EQ(nlohmann::json::parse(read_text(path("r.json")))["verdict"], "not-run");
  expect_status(3, "--kernel blockscale --arch h100 --backend cublaslt");
  expect_refusal("--kernel blockscale", "--arch");
}

TEST_F(Command, RefusesBadUsageInOneLine) {
  const std::string small = kSmall;
  expect_refusal("", "--kernel");
  expect_refusal("--kernel blokscale --arch gfx950", "blockscale");
  expect_refusal("--kernel blockscale --arch gfx905", "gfx950");
  expect_refusal(small + "--set out_dtpe=f32", "out_dtype");
  expect_refusal(small + "--set b_layout=preshufle-16x16", "preshuffle-16x16");
  expect_refusal(small + "--set b_layout=preshuffle-16x16", "multiple of 16");
  expect_refusal(small + "--set unit=wgmma", "mfma");
  expect_refusal(small + "--set bias", "KEY=VALUE");
  expect_refusal(small + "--shape 3x4", "MxNxK");
  expect_refusal(small + "--level quik", "quick");
  expect_refusal(small + "--seed -1", "--seed");
  expect_refusal(small + "--threads 0", "--threads");
  expect_refusal(small + "--bakend device", "--backend");
  expect_refusal(small + "--plugin " + path("none.so"), "none.so");
  expect_refusal(small + "--checkpoint " + path("none"), "none");
  expect_refusal(small + "--json " + path("none/r.json"), "no folder");
  expect_refusal("verfy x", "verify");
  expect_refusal("verify " + path("none"), "none");
  expect_refusal("--set bias=true verify x", "--set");
  EXPECT_THAT(expect_status(0, "--help"), HasSubstr("Examples:"));
  EXPECT_THAT(expect_status(0, "list archs"), HasSubstr("mfma (assumed)"));
}

TEST_F(Command, RefusesBadFilesInOneLine) {
  const std::string file = saved(right_case());
  const std::string whole = read_text(file);
  for (const size_t length : {size_t{0}, size_t{5}, size_t{60}, whole.size() - 1}) {
    std::ofstream(file, std::ios::binary) << whole.substr(0, length);
    expect_refusal("verify " + file, file);
  }
  const auto with = [&](const std::string& name, const Tensor& tensor) {
    Case made = right_case();
    made.tensors[name] = tensor;
    return "verify " + saved(made);
  };
  expect_refusal(with("b", Tensor(Dtype::e4m3fn, {130, 384})), "[130,384]");
  expect_refusal(with("a_scale", Tensor(Dtype::f32, {4, 3})), "[3,4]");
  expect_refusal(with("a", Tensor(Dtype::f32, {3, 400})), "'a' is f32");
  expect_refusal(with("out", Tensor(Dtype::bf16, {3, 129})), "[3,130]");
  expect_refusal(with("a_scales", Tensor(Dtype::f32, {3, 4})), "a_scale");
  expect_refusal("verify " + saved(right_case()) + " --set case_version=2", "upgrade");
}

TEST_F(Command, GeneratesFillsInAndVerifies) {
  expect_status(0, fmt::format("gen {} --set bias=true --out {}", kSmall, path("in")));
  EXPECT_THAT(expect_status(3, "verify " + path("in")), HasSubstr("no output"));
  fs::create_directory(path("out"));
  expect_status(3, "verify " + path("out"));
  expect_status(0, "run --backend emulated " + path("in"));
  const std::vector<fs::path> files = safetensors_in(path("in"));
  for (const fs::path& file : files) {
    expect_status(
        0, fmt::format("reference {} --out {}", file.string(), path("out" / file.filename())));
  }
  const auto report = nlohmann::json::parse(run_fp8check("verify --json - " + path("out")).out);
  EXPECT_EQ(report["schema"], 1);
  EXPECT_EQ(report["verdict"], "pass");
  ASSERT_EQ(report["cases"].size(), files.size());
  EXPECT_EQ(report["cases"][0]["name"], files[0].stem().string());
  EXPECT_EQ(report["cases"][0]["method"], "exact");
  EXPECT_EQ(report["cases"][0]["ran_on"], "external");
}

TEST_F(Command, GivesTheSameBytesForASeedOnAnyThreads) {
  const auto bytes = [&](const std::string& options) {
    const std::string name = "blockscale-realistic-3x130x400";
    expect_status(0,
                  fmt::format("gen {} --case {} --out {} {}", kSmall, name, path("in"), options));
    return std::string(bytes_of(load_case(path("in/" + name + ".safetensors")).tensors.at("b")));
  };
  EXPECT_TRUE(bytes("--threads 1") == bytes("--threads 2"));
  EXPECT_FALSE(bytes("") == bytes("--seed 2"));
}

TEST_F(Command, ShowsTheWorstElementsAndHowToRepeatAFailure) {
  Case wrong = right_case();
  wrong.tensors["out"].set_value(135, 1000);
  const std::string file = saved(wrong);
  const std::string said = expect_status(1, "verify --set unit=wgmma " + file);
  EXPECT_THAT(said, ::testing::ContainsRegex("out\\[1,5\\] +1000 "));
  const size_t repeat = said.find("fp8check verify ");
  ASSERT_NE(repeat, std::string::npos);
  const size_t arguments = repeat + std::strlen("fp8check ");
  EXPECT_EQ(expect_status(1, said.substr(arguments, said.find('\n', repeat) - arguments)), said);
}

TEST_F(Command, RunsTheExamplePlugin) {
  const std::string plugin =
      fmt::format("--kernel blockscale --arch cpu --shape 3x130x400 --plugin {}",
                  (build_dir() / "libfp8check-example.so").string());
  EXPECT_THAT(expect_status(0, plugin), HasSubstr("run on the host"));
  expect_status(3, plugin + " --set out_dtype=f32");
}

TEST_F(Command, TakesFilesAsPeopleSaveThem) {
  Case made = right_case();
  made.arch = "NVIDIA H100 80GB HBM3";
  made.tensors["a"] = made.tensors["a"].view(Dtype::uint8, {3, 400});
  expect_status(0, "verify " + saved(made));
  expect_status(0, "verify --set arch=gfx950:sramecc+:xnack- " + saved(made));
  expect_refusal("verify --kernel mma " + saved(made), "--set kernel=");

  Tensor widened(Dtype::f32, {3, 130});
  for (int64_t i = 0; i < widened.size(); ++i) widened.set_value(i, made.tensors["out"].value(i));
  made.tensors["out"] = widened;
  made.keys.erase("out_dtype");
  EXPECT_THAT(expect_status(1, "verify " + saved(made)), HasSubstr("every value is a bf16"));
}

TEST_F(Command, HoldsAQuantizerToOneRecipe) {
  const auto write = [&](const std::string& shape, const std::string& recipe, bool generated) {
    Case made = reference(
        case_of_kind(request_for("quant-mx", "sm_90", {shape}, {{"recipe", recipe}}), "realistic"));
    made.keys.erase("recipe");
    if (!generated) made.notes.clear();
    Tensor& scales = made.tensors.at("out_scale");
    scales = scales.view(Dtype::uint8, scales.shape());
    save_case(made, path(shape + ".safetensors"));
  };
  write("8x256", "mx-floor", true);
  write("9x256", "mx-floor", true);
  expect_status(0, "verify " + path(""));
  write("7x256", "mx-ceil", true);
  const std::string said = expect_status(1, "verify " + path(""));
  EXPECT_THAT(said, HasSubstr("FAIL 7x256"));
  EXPECT_THAT(said, HasSubstr("--set recipe=mx-floor"));
  write("7x256", "mx-ceil", false);
  expect_status(0, "verify " + path(""));
}

}  // namespace
}  // namespace fp8check::testing::command_test
