#include "ops/quant/judge.h"

#include <fmt/format.h>

#include "numerics/format_traits.h"

namespace fp8check {
namespace {

// The index of the first code that is NaN or Inf, or else the number of codes.
int64_t first_non_finite(const Tensor& codes) {
  std::array<bool, 256> is_number{};
  for (size_t code = 0; code < is_number.size(); ++code) {
    is_number[code] = std::isfinite(decode(codes.dtype(), code));
  }
  const auto* bytes = reinterpret_cast<const uint8_t*>(codes.data());
  const auto finite = [&](uint8_t code) { return is_number[code]; };
  return std::find_if_not(bytes, bytes + codes.size(), finite) - bytes;
}

double scale_at(const QuantOutputs& outputs, int64_t index) {
  return outputs.given ? *outputs.given : outputs.scales.value(outputs.blocks.block_of(index));
}

std::string origin_at(const QuantOutputs& outputs, int64_t index) {
  const Dtype out = outputs.codes.dtype();
  const double x = outputs.input(index);
  const double scale = scale_at(outputs, index);
  const bool has_reciprocal =
      std::isfinite(scale) && std::isfinite(1.0F / static_cast<float>(scale));
  const std::string cause =
      !std::isfinite(x) ? fmt::format("because x is {} there", x)
      : !has_reciprocal ? fmt::format("because its block's scale is {:g}", scale)
      : std::abs(x / scale) > largest(out)
          ? fmt::format("because x/scale, {:g}, overflows {}", x / scale, name_of(out))
          : fmt::format("inside the kernel: x is {:g}, and its scale {:g}", x, scale);
  return fmt::format("the first NaN or Inf, out[{},{}], arose {}", index / outputs.blocks.columns,
                     index % outputs.blocks.columns, cause);
}

bool is_finite(const Amax& amax) { return !amax.nan && std::isfinite(amax.value); }

// A static scale is an input too, and nothing can be divided by zero. Under one, each element
// stands alone.
bool has_finite_inputs(const QuantOutputs& outputs, int64_t index) {
  if (outputs.given) {
    return std::isfinite(outputs.input(index)) && std::isfinite(*outputs.given) &&
           *outputs.given != 0;
  }
  return is_finite(outputs.amaxes[outputs.blocks.block_of(index)]);
}

Verdict verdict_under(const QuantOutputs& outputs, const RecipeFit& fit) {
  const Blocks& blocks = outputs.blocks;
  const Dtype out = fit.quantizer.out();
  Comparison codes("out", outputs.codes);
  fast::parallel_for(outputs.x.size() == 0 ? 0 : blocks.rows, [&](int64_t row) {
    Comparison part = codes.part();
    auto wrong = std::ranges::lower_bound(fit.wrong_codes, row * blocks.columns);
    for (int64_t i = row * blocks.columns; i < (row + 1) * blocks.columns; ++i) {
      const int64_t left = (row + 1) * blocks.columns - i;
      if (part.informative() && (wrong == fit.wrong_codes.end() || *wrong >= i + left)) {
        part.add_matches(left);
        break;
      }
      const auto got = static_cast<uint32_t>(outputs.codes.code(i));
      if (wrong == fit.wrong_codes.end() || *wrong != i) {
        part.informative() ? part.add_matches(1) : part.add(i, {got});
        continue;
      }
      ++wrong;
      compare_code(part, i, out, got,
                   fit.quantizer.legal_codes(outputs.input(i), fit.scalings[blocks.block_of(i)]));
    }
    codes.merge(part);
  });
  Comparison scales("out_scale", outputs.scales);
  for (int64_t i = 0; i < outputs.scales.size(); ++i) {
    const Dtype dtype = outputs.scales.dtype();
    const uint32_t code = scale_code(dtype, fit.scalings[i].scale);
    compare_code(scales, i, dtype, outputs.scales.code(i), {code, code, code, false});
  }
  const Verdict of_scales = scales.verdict(Method::exact);
  Verdict verdict = combine({of_scales, codes.verdict(Method::exact)});
  // Codes that follow a wrong scale would crowd it out.
  if (of_scales.wrong > 0) verdict.worst = of_scales.worst;
  verdict.evidence = name_of(fit.quantizer.recipe().evidence);
  return verdict;
}

Verdict judge_codes(const QuantContract& contract, const QuantOutputs& outputs,
                    const std::vector<RecipeFit>& fits) {
  if (!fits.empty()) {
    const RecipeFit& closest = *std::ranges::min_element(fits, {}, &RecipeFit::free_codes);
    Verdict verdict = verdict_under(outputs, closest);
    verdict.schedule =
        fmt::format("recipe{} {}", fits.size() == 1 ? "" : "s", fmt::join(names_of(fits), ", "));
    // NaN and Inf are held to a recipe only if it is declared.
    if (!contract.declared && std::ranges::all_of(outputs.amaxes, is_finite))
      verdict.recipes = names_of(fits);
    if (closest.free_codes > 0) {
      verdict.notes.push_back(
          fmt::format("{} codes are not the reference's, where the recipe allows more than one",
                      closest.free_codes));
    }
    return verdict;
  }

  RecipeFit fit(outputs, by_nearness(outputs, contract.allowed()).front(), true);
  fit.compare_codes(outputs, true);
  Verdict verdict = verdict_under(outputs, fit);
  verdict.notes = {fmt::format("{} finds {} wrong scales and {} wrong codes",
                               contract.declared ? "recipe " + *contract.declared
                                                 : fmt::format("no recipe fits; the nearest, {},",
                                                               fit.quantizer.recipe().name),
                               fit.wrong_scales.size(), fit.wrong_codes.size())};
  return verdict;
}

}  // namespace

bool has_non_finite(const Tensor& codes) { return first_non_finite(codes) < codes.size(); }

std::optional<Verdict> finite_input_failure(const QuantOutputs& outputs,
                                            const std::function<Names()>& recipes) {
  const Tensor& codes = outputs.codes;
  const double most = largest(codes.dtype());
  Comparison comparison("out", codes);
  std::optional<int64_t> first;
  for (int64_t i = first_non_finite(codes); i < codes.size(); ++i) {
    if (std::isfinite(codes.value(i)) || !has_finite_inputs(outputs, i)) continue;
    if (!first) first = i;
    const double x = outputs.input(i);
    const double saturated = x == 0 ? x : std::clamp(x / scale_at(outputs, i), -most, most);
    comparison.add(i, {nearest_code(codes.dtype(), saturated)});
  }
  if (!first) return std::nullopt;
  comparison.add_matches(codes.size() + outputs.scales.size() - comparison.wrong());
  Verdict verdict = comparison.verdict(Method::exact);
  const bool unguarded =
      !outputs.given && !std::isnormal(static_cast<float>(scale_at(outputs, *first)));
  add_fault(verdict, unguarded ? FaultKind::unguarded_amax : FaultKind::no_saturate,
            "finite input gave NaN or Inf, which only a declared recipe can allow");
  verdict.notes.push_back(origin_at(outputs, *first));
  verdict.notes.push_back(fmt::format("if that is meant, declare it: this case follows recipe={}",
                                      fmt::join(recipes(), " or recipe=")));
  return verdict;
}

Verdict judge_quantizer(const Case& judged) {
  const QuantContract contract(judged);
  const QuantOutputs outputs(contract, judged);
  const std::vector<RecipeFit> fits = fitting(outputs, contract.allowed());
  if (!contract.declared && !fits.empty()) {
    if (auto failure = finite_input_failure(outputs, [&] { return names_of(fits); }))
      return *failure;
  }
  Verdict verdict = judge_codes(contract, outputs, fits);
  if (const int64_t first = first_non_finite(outputs.codes); first < outputs.codes.size()) {
    verdict.notes.push_back(origin_at(outputs, first));
  }
  return verdict;
}

}  // namespace fp8check
