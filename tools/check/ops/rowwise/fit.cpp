// Trying many recipes on a fused quantizer's outputs in one pass.
#include <atomic>

#include "fast/parallel.h"
#include "ops/rowwise/judge.h"

namespace fp8check {
namespace {

// Recipes that do the same to a group share a number, so that only one is tried on it.
struct RecipeClasses {
  std::vector<size_t> above_guards, anywhere;
  std::vector<Recipe> parts;

  explicit RecipeClasses(const std::vector<TriedRecipe>& tried) {
    const auto number_of = [&](const Recipe& part) {
      const size_t number = std::ranges::find(parts, part) - parts.begin();
      if (number == parts.size()) parts.push_back(part);
      return number;
    };
    for (const TriedRecipe& one : tried) {
      above_guards.push_back(number_of(finite_part_of(one.quantizer, true)));
      anywhere.push_back(number_of(finite_part_of(one.quantizer, false)));
    }
  }
};

// Most codes of a group are far enough from a tie to be right under every way to divide by its
// stored scale. Only the rest are held to each recipe.
class GroupCodes {
 public:
  GroupCodes(const RowJudge& judge, std::span<const Interval> values, int64_t first, double scale,
             float least_limit)
      : out_(judge.out), values_(values), first_(first), scale_(scale) {
    const Dtype dtype = out_.dtype();
    for (int64_t k = 0; k < std::ssize(values); ++k) {
      const uint64_t got = out_.code(first + k);
      const auto gives_it = [&](double y) {
        return nearest_code(dtype, y / scale * (1 - margin_)) == got &&
               nearest_code(dtype, y / scale * (1 + margin_)) == got;
      };
      const Interval& y = values[k];
      const bool is_clear = std::abs(decode(dtype, got)) <= least_limit &&
                            (gives_it(y.value) || gives_it(y.low) || gives_it(y.high));
      if (!is_clear) unclear_.push_back(k);
    }
  }

  [[nodiscard]] bool keep_to(const Quantizer& quantizer,
                             const std::vector<Scaling>& scalings) const {
    const auto is_legal = [&](int64_t k) {
      const LegalCodes legal = codes_within(quantizer, values_[k], scalings);
      const AllowedCodes allowed{legal.expected, legal.low, legal.high, legal.nan};
      return allowed.contains(out_.dtype(), out_.code(first_ + k));
    };
    const auto divides_by_scale = [&](const Scaling& scaling) {
      const double ratio = scaling.divides ? scaling.operand / scale_ : scaling.operand * scale_;
      return std::abs(ratio - 1) <= margin_ / 2;
    };
    if (std::ranges::any_of(scalings, divides_by_scale))
      return std::ranges::all_of(unclear_, is_legal);
    for (int64_t k = 0; k < std::ssize(values_); ++k) {
      if (!is_legal(k)) return false;
    }
    return true;
  }

 private:
  const Tensor& out_;
  std::span<const Interval> values_;
  int64_t first_;
  double scale_;
  // Dividing by a power of two is exact.
  double margin_ = std::isnormal(scale_) && scale_ == pow2(exponent_of(scale_)) ? 0 : 0x1p-20;
  std::vector<int64_t> unclear_;
};

}  // namespace

std::vector<bool> RowJudge::fitting_finite_groups(const RowForm& form,
                                                  const std::vector<TriedRecipe>& tried) const {
  const QuantContract& contract = quant_contract();
  const RecipeClasses classes(tried);
  float least_limit = INFINITY;
  for (const TriedRecipe& one : tried) least_limit = std::min(least_limit, one.quantizer.limit());
  std::vector<std::atomic<bool>> failed(tried.size());

  const auto try_group = [&](std::span<const Interval> values, int64_t first, int64_t block) {
    const AmaxInterval amax(values);
    if (amax.open || amax.value.nan || amax.high.nan || std::isinf(amax.high.value)) return;
    const double scale =
        has_row_scales ? scales.value(block) : static_cast<float>(tensor("scale").value(0));
    const GroupCodes codes(*this, values, first, scale, least_limit);
    const float least = std::min(amax.low.value, contract.amax_limit);
    std::vector<std::optional<bool>> known(classes.parts.size());
    for (size_t i = 0; i < tried.size(); ++i) {
      if (failed[i]) continue;
      const Quantizer& quantizer = tried[i].quantizer;
      const bool is_plain =
          has_row_scales ? is_above_guards(quantizer, least) : is_usable(static_cast<float>(scale));
      std::optional<bool>& fits = known[(is_plain ? classes.above_guards : classes.anywhere)[i]];
      if (!fits) {
        const auto [scalings, is_legal] = scalings_of(quantizer, form.rounds, block, amax);
        fits = is_legal && codes.keep_to(quantizer, scalings);
      }
      if (!*fits) failed[i] = true;
    }
  };
  const Blocks blocks = contract.blocks(out.shape());
  fast::parallel_for(out.size() == 0 ? 0 : std::ssize(equal_rows.sets), [&](int64_t set) {
    if (std::ranges::all_of(failed, [](const auto& one) { return one.load(); })) return;
    const int64_t row = equal_rows.firsts[set];
    const std::vector<Interval> values = operation.row(*this, form, row);
    for (int64_t k = 0; k < blocks.columns; k += blocks.width) {
      try_group(std::span(values).subspan(k, std::min(blocks.width, blocks.columns - k)),
                row * blocks.columns + k, row * blocks.across + k / blocks.width);
    }
  });
  std::vector<bool> fits;
  for (const std::atomic<bool>& one : failed) fits.push_back(!one);
  return fits;
}

}  // namespace fp8check
