#include "ops/rowwise/limits.h"

#include "ops/quant/fit.h"

namespace fp8check {

RowLimits::RowLimits(const Case& judged, std::optional<QuantContract> quantized)
    : setting(std::move(quantized)), out(judged.tensors.at("out")), judged_(judged) {
  if (!setting) return;
  const Blocks blocks = setting->blocks(out.shape()[0], out.shape()[1]);
  width_ = blocks.width;
  if (!judged.tensors.contains("out_scale")) return;
  scales = unpack(setting->layout, judged.tensors.at("out_scale"), blocks.down, blocks.across);
  if (scales.dtype() == Dtype::uint8) scales = scales.view(Dtype::e8m0, scales.shape());
}

std::vector<Variant> RowLimits::variants(const std::vector<RowForm>& forms,
                                         const Names& recipes) const {
  std::vector<Variant> all;
  for (const RowForm& form : forms) {
    if (!setting) {
      all.push_back({form, std::nullopt});
      continue;
    }
    for (const std::string& recipe : recipes.empty() ? recipe_names() : recipes) {
      for (const Quantizer& quantizer : setting->variants_of(recipe)) {
        all.push_back({form, quantizer});
      }
    }
  }
  return all;
}

std::vector<Scaling> RowLimits::scalings_of(const Quantizer& quantizer, const RowForm& form,
                                            int64_t block, std::span<const Interval> group,
                                            const Sink& of_scale) const {
  const Dtype dtype = scales.dtype();
  if (judged_.tensors.contains("scale")) {
    const auto given = static_cast<float>(judged_.tensors.at("scale").value(0));
    if (block == 0 && scales.size() > 0) of_scale(0, {scale_code(dtype, given)});
    return {quantizer.given(given)};
  }
  const AmaxInterval amax(group);
  const auto got = static_cast<uint32_t>(scales.code(block));
  if (amax.open) return {{1, 1, false, true}};
  std::vector<Scaling> legal =
      scalings_within(quantizer, amax, form.rounds == Rounds::none ? Dtype::f32 : form.dtype,
                      static_cast<float>(scales.value(block)));
  const Scaling expected = legal.front();
  std::erase_if(legal, [&](const Scaling& scaling) {
    return ulp_distance(dtype, scale_code(dtype, scaling.scale), got) > 0;
  });
  of_scale(block, {legal.empty() ? scale_code(dtype, expected.scale) : got});
  return legal.empty() ? std::vector{expected} : legal;
}

void RowLimits::visit(const Variant& variant, int64_t row, std::span<const Interval> values,
                      const Sink& of_code, const Sink& of_scale) const {
  const int64_t length = std::ssize(values);
  int64_t index = row * length;
  if (!variant.quantizer) {
    for (const Interval& y : values) of_code(index++, codes_of(out.dtype(), y));
    return;
  }
  for (int64_t k = 0, block = row * ceil_div(length, width_); k < length; k += width_, ++block) {
    const auto group = values.subspan(k, std::min(width_, length - k));
    const std::vector<Scaling> scalings =
        scalings_of(*variant.quantizer, variant.form, block, group, of_scale);
    for (const Interval& y : group) {
      const LegalCodes legal = codes_within(*variant.quantizer, y, scalings);
      of_code(index++, {legal.expected, legal.low, legal.high, legal.nan});
    }
  }
}

}  // namespace fp8check
