#include "quant/layout.h"

#include <gtest/gtest.h>

#include <algorithm>

#include "fp8check/error.h"
#include "numerics/random.h"
#include "support/property.h"

namespace fp8check::layout_test {
namespace {

using testing::draw;

std::vector<int> bytes_of(const Tensor& tensor) {
  const auto* first = reinterpret_cast<const uint8_t*>(tensor.data());
  return {first, first + tensor.size() * size_of(tensor.dtype())};
}

int64_t offset_of(Layout layout, int64_t rows, int64_t columns, int64_t r, int64_t c) {
  Tensor matrix(Dtype::e8m0, {rows, columns});
  matrix.set_code(r * columns + c, 1);
  const std::vector<int> stored = bytes_of(pack(layout, matrix));
  return std::find(stored.begin(), stored.end(), 1) - stored.begin();
}

TEST(Layout, PutsElementsWhereTheLibrariesDo) {
  EXPECT_EQ(offset_of(Layout::transposed, 5, 3, 1, 2), 11);
  EXPECT_EQ(offset_of(Layout::tma_aligned, 5, 3, 1, 2), 17);
  EXPECT_EQ(offset_of(Layout::packed_ue8m0, 5, 7, 1, 6), 38);
  EXPECT_EQ(offset_of(Layout::swizzle_128x4, 200, 8, 161, 6), 1558);
  EXPECT_EQ(offset_of(Layout::aiter_shuffle, 50, 16, 49, 13), 839);
  EXPECT_EQ(offset_of(Layout::preshuffle_16x16, 32, 128, 17, 35), 2579);
}

TEST(Layout, PoisonsOnlyThePaddingThatIsUninitialised) {
  Tensor one(Dtype::e8m0, {1, 1});
  one.set_code(0, 7);
  const auto poisoned = [&](Layout layout) {
    return std::ranges::count(bytes_of(pack(layout, one)), 0xFF);
  };
  EXPECT_EQ(poisoned(Layout::tma_aligned), 3);
  EXPECT_EQ(poisoned(Layout::packed_ue8m0), 12);
  EXPECT_EQ(poisoned(Layout::swizzle_128x4), 0);
  EXPECT_EQ(poisoned(Layout::aiter_shuffle), 256 * 8 - 1);
  EXPECT_EQ(pack(Layout::packed_ue8m0, one).code(0), 7);
}

TEST(Layout, UnpacksWhatItPacked) {
  testing::for_all(200, []() -> std::string {
    const Layout layout = parse_layout(testing::draw_from(scale_layouts()));
    const Shape shape{draw(0, 3), draw(0, 300), draw(0, 20)};
    Tensor matrices(needs_e8m0(layout) ? Dtype::e8m0 : Dtype::f32, shape);
    Random random(testing::draw_seed());
    for (int64_t i = 0; i < matrices.size(); ++i) matrices.set_code(i, random.bits());
    const Tensor back = unpack(layout, pack(layout, matrices), shape[1], shape[2]);
    return back.shape() == shape && bytes_of(back) == bytes_of(matrices) ? "" : "it differs";
  });
}

TEST(Layout, RefusesWhatItCannotHold) {
  EXPECT_THROW(stored_shape(Layout::preshuffle_16x16, 17, 32), Error);
  EXPECT_THROW(pack(Layout::packed_ue8m0, Tensor(Dtype::f32, {4, 4})), Error);
}

}  // namespace
}  // namespace fp8check::layout_test
