#include "ops/convert/faults.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/contract.h"
#include "core/random_data.h"
#include "faults/cast_faults.h"
#include "faults/mutant.h"
#include "faults/sampling.h"
#include "numerics/format_traits.h"
#include "ops/quant/mutants.h"

namespace fp8check {
namespace {

// A code's value if it always had its hidden bit, and were never Inf or NaN.
double as_normal(Dtype dtype, uint64_t code) {
  const Format& format = format_of(dtype);
  const uint64_t magnitude = code & ~uint64_t{format.sign_bit()};
  const uint64_t one = uint64_t{1} << format.fraction_bits;
  return (magnitude == code ? 1 : -1) * static_cast<double>(one + magnitude % one) *
         pow2(static_cast<int>(magnitude / one) - format.bias - format.fraction_bits);
}

std::function<void(Case&)> kernel_of(const std::function<uint32_t(uint64_t)>& code,
                                     double factor = 2) {
  return [code, factor](Case& filled) {
    const Tensor& x = filled.tensors.at("x");
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < x.size(); ++i) out.set_code(i, code(x.code(i)));
    rescale(filled, factor);
  };
}

}  // namespace

Conversion conversion_of(const Case& contract) {
  const Dtype to = dtype_key(contract, "out_dtype");
  return {converter_of(arch_of(contract), to), dtype_key(contract, "x_dtype"), to,
          contract.keys.at("saturate") == "true"};
}

void rescale(Case& filled, double factor) {
  if (!filled.tensors.contains("out_scale")) return;
  const Tensor& scale = filled.tensors.at("scale");
  Tensor& out = filled.tensors.at("out_scale");
  for (int64_t i = 0; i < scale.size(); ++i) out.set_value(i, factor * scale.value(i));
}

std::vector<ConvertFault> convert_faults(const Conversion& conversion) {
  const Dtype from = conversion.from;
  const Dtype to = conversion.to;
  if (conversion.keeps_bytes()) {
    return {{"fnuz-negative-zero", "-0 keeps its byte, which makes it NaN",
             [](uint64_t code) { return static_cast<uint32_t>(code); }},
            {"fn-fnuz-swap", "values are kept, and not bytes", [=](uint64_t code) {
               return encode(to, decode(from, code), Rounding::nearest_even, Overflow::saturate);
             }}};
  }
  const bool widens = size_of(to) > size_of(from);
  const double limit = conversion.saturate && !widens ? largest(to) : INFINITY;
  std::vector<ConvertFault> faults;
  const auto reading = [&](const char* kind, const std::string& how, auto value) {
    faults.push_back({kind, how, [=](uint64_t code) {
                        return nearest_code(to, std::clamp<double>(value(code), -limit, limit));
                      }});
  };
  if (from == Dtype::e8m0) {
    reading("e8m0-end-codes", "the byte is shifted into an f32's exponent",
            [](uint64_t code) { return decode(Dtype::f32, code << 23); });
    reading("e8m0-end-codes", "byte 255 is 2^128",
            [](uint64_t code) { return pow2(static_cast<int>(code) - 127); });
    return faults;
  }
  if (is_fp8(from)) {
    reading("decode-as-normal", "every code has a hidden 1, and none is NaN",
            [=](uint64_t code) { return as_normal(from, code); });
    reading("decode-as-normal", "every code but zero has a hidden 1, and none is NaN",
            [=](uint64_t code) {
              return decode(from, code) == 0 ? decode(from, code) : as_normal(from, code);
            });
    reading("decode-as-normal", "no code is NaN", [=](uint64_t code) {
      return std::isnan(decode(from, code)) ? as_normal(from, code) : decode(from, code);
    });
    reading("fn-fnuz-swap", fmt::format("it decodes as {}", name_of(sibling_of(from))),
            [=](uint64_t code) { return decode(sibling_of(from), code); });
    reading("flush-subnormal", "subnormal inputs become zero", [=](uint64_t code) {
      const double value = decode(from, code);
      return std::abs(value) < pow2(format_of(from).min_exponent()) ? value * 0 : value;
    });
  }
  if (widens) return faults;
  for (const CastFault& fault : cast_faults(to)) {
    faults.push_back({fault.kind, fault.how, [=, cast = fault.code](uint64_t code) {
                        const double x = decode(from, code);
                        return std::isnan(x) ? conversion.code(code) : cast(x, limit);
                      }});
  }
  reading("nan-miscast", "NaN becomes the largest value", [=](uint64_t code) {
    const double x = decode(from, code);
    return std::isnan(x) ? std::copysign(largest(to), x) : x;
  });
  if (!conversion.saturate) {
    faults.push_back({"no-saturate", "it saturates, against the contract", [=](uint64_t code) {
                        return Conversion{conversion.converter, from, to, true}.code(code);
                      }});
  }
  return faults;
}

void diagnose_convert(const Case& failed, Verdict& verdict) {
  const Conversion conversion = conversion_of(failed);
  const Tensor& x = failed.tensors.at("x");
  const Tensor& out = failed.tensors.at("out");
  const std::vector<int64_t> wrong = wrong_in(verdict, "out");
  std::vector<Candidate> candidates;
  for (const ConvertFault& fault : convert_faults(conversion)) {
    const auto gives = [&](int64_t i) {
      return same_code(conversion.to, fault.code(x.code(i)), out.code(i));
    };
    if (wrong.empty() || !std::ranges::all_of(wrong, gives)) continue;
    const auto contradicts = [&](int64_t i) {
      const LegalCodes legal = conversion.legal_codes(x.code(i));
      return !gives(i) && !legal.contains(conversion.to, fault.code(x.code(i)));
    };
    const int64_t columns = x.shape().empty() ? 1 : x.shape().back();
    candidates.push_back({fault.kind, fault.how,
                          std::ranges::count_if(beside(wrong, columns), contradicts),
                          std::ranges::count_if(spread(x.size(), 4096), contradicts)});
  }
  rank_candidates(std::move(candidates), wrong_codes(failed, verdict), verdict);

  const std::vector<int64_t> scales = wrong_in(verdict, "out_scale");
  if (!scales.empty() && std::ranges::all_of(scales, [&](int64_t i) {
        return failed.tensors.at("out_scale").code(i) == failed.tensors.at("scale").code(i);
      })) {
    confirm(verdict, "fn-fnuz-swap", "the scales come back as they were, and not doubled");
  }
}

std::vector<Specimen> convert_mutants() {
  const auto casting = [](const char* from, const char* to) {
    return Keys{{"x_dtype", from}, {"out_dtype", to}};
  };
  const std::vector<Target> targets{
      {"sm_90", {}, {}, {}, true},
      {"gfx942", {}, {}, {"does not clamp", "only from above"}, false, {"3x50"}},
      {"sm_89", casting("f16", "e5m2"), {"ties-", "truncation", "carry-lost", "no-saturate"}},
      {"gfx950", casting("f32", "bf16"), {"ties-", "truncation", "flush-subnormal", "nan-miscast"}},
      {"gfx950", casting("e4m3fn", "f32"), {}, {}, true},
      {"gfx942", casting("e5m2fnuz", "f16")},
      {"sm_100", casting("e8m0", "f32"), {}, {}, true},
      {"gfx942", {{"x_dtype", "e4m3fn"}, {"with_scale", "true"}}, {}, {}, true}};
  std::vector<Specimen> mutants;
  for (const Target& target : targets) {
    const Request request = target.request("convert");
    const Conversion conversion = conversion_of(contract_of(request));
    const auto right = [conversion](uint64_t code) { return conversion.code(code); };
    const std::string under =
        fmt::format(", from {} to {}", name_of(conversion.from), name_of(conversion.to));
    for (const ConvertFault& fault : convert_faults(conversion)) {
      if (!target.takes(fault.kind, fault.how)) continue;
      const Specimen mutant{fault.kind, fault.how + under, request, kernel_of(fault.code)};
      mutants.push_back(mutant);
      if (!target.gates) continue;
      for (const Trigger& gate : {Trigger::range("M", 1, 16), Trigger::tile(1, 1, -1, -1),
                                  Trigger::range("B", 2, INT32_MAX)}) {
        mutants.push_back(triggered(mutant, kernel_of(right), gate));
      }
    }
    if (!conversion.keeps_bytes()) continue;
    mutants.push_back({"fn-fnuz-swap", "the scale is not doubled", request, kernel_of(right, 1)});
  }
  return mutants;
}

Specimen legal_convert(Random random) {
  const Arch arch = one_of(random, all_archs());
  Target target{.arch = arch.name, .keys = {}, .shapes = {random_shape(nullptr, random)}};
  if (random.below(4) == 0) target.shapes[0].insert(0, "2x");
  for (const Key& key : find_operation("convert").keys(arch)) {
    if (!key.optional && random.below(3) > 0) target.keys[key.name] = one_of(random, key.choices);
  }
  const Request request = target.request("convert");
  const Conversion conversion = conversion_of(contract_of(request));
  const bool overflows = random.below(2) == 0;
  const double nan = std::copysign(NAN, random.sign());
  const auto code = [=](uint64_t input) -> uint32_t {
    const Converter& arch_has = conversion.converter;
    const double x = decode(conversion.from, input);
    if (std::isnan(x)) return nearest_code(conversion.to, nan);
    if (conversion.keeps_bytes()) return nearest_code(conversion.to, x / 2);
    const double most = largest(conversion.to);
    if (!conversion.saturate) {
      const bool early = overflows && arch_has.edge_in_doubt && std::abs(x) > most;
      return nearest_code(conversion.to, early ? x * INFINITY : x);
    }
    const bool kept = std::isinf(x) && (arch_has.inf_in_doubt ? overflows : arch_has.keeps_inf);
    return nearest_code(conversion.to, kept ? x : std::clamp(x, -most, most));
  };
  return {"", fmt::format("NaN as {}, and overflow where in doubt {}", nan, overflows), request,
          kernel_of(code)};
}

const FaultModel& convert_fault_model() {
  static const FaultModel model{
      []([[maybe_unused]] const Operation& operation) { return convert_mutants(); },
      []([[maybe_unused]] const Operation& operation, Random random) {
        return legal_convert(random);
      },
      diagnose_convert};
  return model;
}

}  // namespace fp8check
