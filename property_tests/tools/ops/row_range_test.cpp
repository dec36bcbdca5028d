// Libraries switch kernels by the number of rows, so each range of it must show a fault by itself.
#include <gmock/gmock.h>

#include <bit>

#include "tools/ops/attention_subjects.h"

namespace fp8check::testing::row_range_test {
namespace {

using ::testing::IsEmpty;
using Kernel = std::function<Case(const Case&)>;

// The default cases of `quick`, by the least power of two that one axis of a tensor does not
// exceed.
class RowRanges {
 public:
  RowRanges(const std::string& kernel, const std::string& tensor, size_t axis, uint64_t most)
      : most_(most) {
    for (const Case& made : cases_of(request_for(kernel, "sm_90"))) {
      cases_[std::bit_ceil<uint64_t>(made.tensors.at(tensor).shape()[axis])].push_back(made);
    }
  }

  // The ranges in which the kernel fails no case.
  std::vector<uint64_t> passed_by(const Kernel& kernel) {
    std::vector<uint64_t> passed;
    for (uint64_t top = 1; top <= most_; top *= 2) {
      if (!first_failure(cases_[top], kernel)) passed.push_back(top);
    }
    return passed;
  }

 private:
  uint64_t most_;
  std::map<uint64_t, std::vector<Case>> cases_;
};

// A kernel that reads the last row (axis 0) or column (axis 1) of a matrix as the one before, in
// the cases where axis `ragged` of the tensor `of` ends in part of a block.
Kernel repeating(const std::string& name, size_t axis, const std::string& of, size_t ragged) {
  return [=](const Case& inputs) {
    return misread(inputs, [&](Case& changed) {
      Tensor& x = changed.tensors.at(name);
      const int64_t length = changed.tensors.at(of).shape()[ragged];
      if (length < 128 || length % 128 == 0) return;
      const int64_t columns = x.shape()[1];
      for (int64_t i = 0; i < x.size(); ++i) {
        const bool last = axis == 0 ? i >= x.size() - columns : i % columns == columns - 1;
        if (last) x.set_code(i, x.code(i - (axis == 0 ? columns : 1)));
      }
    });
  };
}

TEST(RowRangeCoverage, ScalesOfTheLastBlocksOfAGemm) {
  RowRanges ranges("blockscale", "a", 0, 2048);
  EXPECT_THAT(ranges.passed_by(repeating("a_scale", 1, "b", 1)), IsEmpty());
  EXPECT_THAT(ranges.passed_by(repeating("b_scale", 0, "b", 0)), IsEmpty());
}

TEST(RowRangeCoverage, APartialGroup) {
  EXPECT_THAT(RowRanges("quant-group", "x", 0, 2048).passed_by(repeating("x", 1, "x", 1)),
              IsEmpty());
}

TEST(RowRangeCoverage, HeadsTilesAndCastsOfAttention) {
  using enum FlashHooks::What;
  RowRanges ranges("attention", "q", 1, 512);
  for (const FlashHooks& fault : {FlashHooks{heads_by_modulo},
                                  {skips_rescale, FlashHooks::total},
                                  {truncates, 'p'},
                                  {flushes_subnormals, 'k'}}) {
    const auto kernel = [&](const Case& inputs) { return run({.hooks = fault}, inputs); };
    EXPECT_THAT(ranges.passed_by(kernel), IsEmpty()) << static_cast<int>(fault.what);
  }
}

}  // namespace
}  // namespace fp8check::testing::row_range_test
