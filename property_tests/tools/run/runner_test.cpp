// Every operation's runner against its reference, over random contracts, shapes and probes.
#include <fmt/format.h>
#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "core/contract.h"
#include "run/subjects.h"
#include "support/paths.h"
#include "support/property.h"
#include "tools/each_operation.h"

namespace fp8check::testing::runner_test {
namespace {

constexpr int kCases = 200;
#ifdef __SANITIZE_ADDRESS__
constexpr int kEmulatedCases = 25;  // each is ten times slower, and the plain build runs them all
#else
constexpr int kEmulatedCases = kCases;
#endif

// Each key keeps its default more often than not. Shapes are ragged or round.
Request draw_request(const Operation& operation, const std::string& arch) {
  Request request = request_for(operation.name(), arch);
  for (const Key& key : operation.keys(find_arch(arch))) {
    if (draw(0, 3) < 3) continue;
    request.keys[key.name] =
        key.or_number && draw_flag() ? std::to_string(draw(1, 5)) : draw_from(key.choices);
  }
  Shape shape;
  const int64_t multiple = draw_from<int64_t>({1, 32});
  for (const Dimension& dimension : operation.signature().dimensions) {
    const int64_t step =
        std::lcm(dimension.multiple, dimension.small >= 2 * multiple ? multiple : 1);
    shape.push_back(step * draw(1, dimension.small / step));
  }
  request.shapes = {fmt::to_string(fmt::join(shape, "x"))};
  request.seed = draw_seed();
  return request;
}

using RunCase = std::function<Verdict(Case&)>;

// Draws until a case is valid, supported and informative, so that each one counts.
std::string check_one(const Operation& operation, const Names& archs, const RunCase& run) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    const Request request = draw_request(operation, draw_from(archs));
    Case made;
    try {
      made = draw_from(plan(request)).make();
    } catch (const Error&) {
      continue;
    }
    const Verdict verdict = run(made);
    if (verdict.status == Status::pass) return "";
    if (verdict.status == Status::skipped) continue;
    std::string text = fmt::format("seed {}", request.seed);
    for (const auto& [key, value] : request.keys) text += fmt::format(" {}={}", key, value);
    return text + '\n' + text_of(verdict);
  }
  return "no case was judged";
}

class Runner : public ::testing::TestWithParam<const Operation*> {
 protected:
  static void check_all(const Names& archs, const RunCase& run, int cases = kCases) {
    for_all(cases, [&] { return check_one(*GetParam(), archs, run); });
  }
};

TEST_P(Runner, EmulatedIsWithinTheBounds) {
  check_all(
      names_in(all_archs()),
      [](Case& made) { return Subject::backend("emulated", made.arch).run(made); }, kEmulatedCases);
}

TEST_P(Runner, OnTheGpuIsWithinTheBounds) {
  if (gpus_present().empty()) GTEST_SKIP() << "there is no GPU";
  Subject subject = Subject::backend("device", "");
  check_all({subject.arch()}, [&](Case& made) { return subject.run(made); });
}

// The kernel reads the last element of its first input as zero, as an off-by-one mask would.
TEST_P(Runner, PropertyFailsOnABrokenKernel) {
  Tampered broken("sm_90", [](const fp8check_call& call, const Tampered::Kernel& kernel) {
    Tensor input = tensor_in(call, GetParam()->inputs().front());
    const uint64_t last = input.code(input.size() - 1);
    input.set_code(input.size() - 1, 0);
    const fp8check_status status = kernel(call);
    input.set_code(input.size() - 1, last);
    return status;
  });
  EXPECT_NONFATAL_FAILURE(
      check_all({"sm_90"}, [&](Case& made) { return broken.subject().run(made); }), "FAIL");
}

// Diagnosis runs CPU kernels, which must take every case that the judge does.
TEST_P(Runner, FailsAWrongOutputWhenADimensionIsEmpty) {
  const Operation& operation = *GetParam();
  Request request = request_for(operation.name(), "sm_90");
  request.shapes = {shape_text(operation.golden_shape())};
  const Case whole = with_complete_contract(plan(request).front().make());
  int emptied = 0;
  for (const Dimension& dimension : operation.signature().dimensions_of(operation.lengths(whole))) {
    const auto part =
        dimension.may_be_empty ? operation.crop(whole, {dimension.name, 0, 0}) : std::nullopt;
    if (!part) continue;
    ++emptied;
    Case filled = reference(*part);
    int64_t changed = 0;
    for (auto& [name, tensor] : filled.tensors) {
      for (int64_t i = 0; is_output(name) && i < tensor.size(); ++i, ++changed)
        tensor.set_value(i, 96);
    }
    EXPECT_EQ(verify(filled).status == Status::fail, changed > 0) << dimension.name;
  }
  EXPECT_GT(emptied, 0);
}

TEST_P(Runner, HasGoldenFilesAndItsPlaceInTheManual) {
  const std::string name = GetParam()->name();
  for (const Arch& arch : all_archs()) {
    const std::string file = fmt::format("golden/computed/{}-{}.safetensors", name, arch.name);
    EXPECT_TRUE(std::filesystem::exists(source_dir() / file)) << file;
  }
  const std::string bounds = read_text(source_dir() / "docs/bounds.md");
  const std::string table = bounds.substr(0, bounds.find("\n## "));
  EXPECT_NE(table.find('`' + name + '`'), std::string::npos);
  EXPECT_NE(read_text(source_dir() / "docs/cases.md").find('`' + name + '`'), std::string::npos);
}

INSTANTIATE_TEST_SUITE_P(Each, Runner, ::testing::ValuesIn(all_operations()), operation_name);

}  // namespace
}  // namespace fp8check::testing::runner_test
