// Finding a form and a recipe under which every element of a row operation is legal.
#include <fmt/format.h>

#include <atomic>
#include <utility>

#include "contract.h"
#include "fast/parallel.h"
#include "ops/quant/fit.h"
#include "ops/rowwise/row_operation.h"

namespace fp8check {
namespace {

// One call follows one of these throughout.
struct Way {
  RowForm form;
  std::optional<Quantizer> quantizer;
};

class RowJudge {
 public:
  RowJudge(const RowOperation& operation, const Case& judged, std::optional<QuantSetting> setting)
      : operation_(operation),
        judged_(judged),
        out_(judged.tensors.at("out")),
        setting_(std::move(setting)) {
    if (!setting_) return;
    const Blocks blocks = setting_->blocks(out_.shape()[0], out_.shape()[1]);
    width_ = blocks.width;
    if (!judged.tensors.contains("out_scale")) return;
    scales_ = unpack(setting_->layout, judged.tensors.at("out_scale"), blocks.down, blocks.across);
    if (scales_.dtype() == Dtype::uint8) scales_ = scales_.view(Dtype::e8m0, scales_.shape());
  }

  // Each form with each recipe that the contract allows, or with its usual one alone.
  [[nodiscard]] std::vector<Way> ways(const std::vector<RowForm>& forms, bool usual) const {
    std::vector<Way> all;
    for (const RowForm& form : forms) {
      if (!setting_) {
        all.push_back({form, std::nullopt});
        continue;
      }
      for (const Quantizer& quantizer :
           usual ? setting_->variants_of(setting_->usual) : setting_->allowed()) {
        all.push_back({form, quantizer});
      }
    }
    return all;
  }

  // Unless `to_the_end`, it stops at the first row that is wrong.
  [[nodiscard]] Verdict verdict(const Way& way, bool to_the_end) const {
    Tally codes("out", out_);
    Tally scales("out_scale", scales_);
    std::atomic<bool> stop = false;
    fast::parallel_for(out_.size() == 0 ? 0 : out_.shape()[0], [&](int64_t row) {
      if (stop) return;
      const std::vector<Span> values = operation_.row(judged_, way.form, row);
      Tally own_codes = codes.part();
      Tally own_scales = scales.part();
      if (way.quantizer) {
        add_groups(*way.quantizer, way.form, row, values, own_codes, own_scales);
      } else {
        int64_t i = row * std::ssize(values);
        for (const Span& y : values) own_codes.add(i++, codes_of(out_.dtype(), y));
      }
      if (!to_the_end && own_codes.wrong() + own_scales.wrong() > 0) stop = true;
      codes.merge(own_codes);
      scales.merge(own_scales);
    });
    Verdict whole = combine({codes.verdict(Method::bound), scales.verdict(Method::bound)});
    whole.schedule = describe(judged_, way.form);
    if (way.quantizer) whole.schedule += fmt::format(", recipe={}", way.quantizer->recipe().name);
    return whole;
  }

  [[nodiscard]] std::optional<Verdict> first_fit(const std::vector<Way>& tried) const {
    for (const Way& way : tried) {
      if (Verdict found = verdict(way, false); found.status != Status::fail) return found;
    }
    return std::nullopt;
  }

 private:
  // Judges a group's scale, and gives the scalings that its codes may then follow.
  std::vector<Scaling> add_scale(const Quantizer& quantizer, const RowForm& form, int64_t block,
                                 std::span<const Span> group, Tally& scales) const {
    const Dtype dtype = scales_.dtype();
    if (judged_.tensors.contains("scale")) {
      const auto given = static_cast<float>(judged_.tensors.at("scale").value(0));
      if (block == 0 && scales_.size() > 0) scales.add(0, {scale_code(dtype, given)});
      return {quantizer.given(given)};
    }
    const AmaxSpan amax(group);
    const auto got = static_cast<uint32_t>(scales_.code(block));
    if (amax.open) return {{1, 1, false, true}};
    std::vector<Scaling> legal =
        scalings_within(quantizer, amax, form.rounds == Rounds::none ? Dtype::f32 : form.dtype,
                        static_cast<float>(scales_.value(block)));
    const Scaling expected = legal.front();
    std::erase_if(legal, [&](const Scaling& scaling) {
      return ulp_distance(dtype, scale_code(dtype, scaling.scale), got) > 0;
    });
    scales.add(block, {legal.empty() ? scale_code(dtype, expected.scale) : got});
    return legal.empty() ? std::vector{expected} : legal;
  }

  void add_groups(const Quantizer& quantizer, const RowForm& form, int64_t row,
                  std::span<const Span> values, Tally& codes, Tally& scales) const {
    const int64_t length = std::ssize(values);
    for (int64_t k = 0, block = row * ceil_div(length, width_); k < length; ++block) {
      const auto group = values.subspan(k, std::min(width_, length - k));
      const std::vector<Scaling> scalings = add_scale(quantizer, form, block, group, scales);
      for (const Span& y : group) {
        const LegalCodes legal = codes_within(quantizer, y, scalings);
        codes.add(row * length + k++, {legal.expected, legal.low, legal.high, legal.nan});
      }
    }
  }

  const RowOperation& operation_;
  const Case& judged_;
  const Tensor& out_;
  std::optional<QuantSetting> setting_;
  int64_t width_ = 0;
  Tensor scales_;  // unpacked, or empty
};

}  // namespace

Verdict RowOperation::judge(const Case& judged) const {
  std::optional<QuantSetting> setting;
  if (is_quantized(judged)) setting.emplace(quantizer_case(judged));
  const RowJudge rows(*this, judged, setting);
  const std::vector<Way> usual = rows.ways(forms_of(judged), true);
  if (auto fit = rows.first_fit(usual)) return *fit;
  if (setting && !setting->declared) {
    if (auto fit = rows.first_fit(rows.ways(forms_of(judged), false))) return *fit;
  }

  std::vector<Verdict> failures;
  failures.reserve(usual.size());
  for (const Way& way : usual) failures.push_back(rows.verdict(way, true));
  Verdict nearest = *std::ranges::min_element(failures, {}, &Verdict::wrong);
  nearest.notes.push_back("the counts are for " + std::exchange(nearest.schedule, ""));
  if (const auto other = rows.first_fit(rows.ways(forms_of(judged, true), true))) {
    add_fault(nearest, "skip-intermediate-round",
              fmt::format("it matches {}, which the contract does not allow", other->schedule));
  }
  return nearest;
}

}  // namespace fp8check
