// Wrong and right casts, for the self-test and for diagnoses.
#include <fmt/format.h>

#include "faults/cast_faults.h"
#include "faults/diagnosis.h"
#include "judge/comparison.h"
#include "ops/convert/operation.h"

namespace fp8check {
namespace {

struct ConvertKernel {
  std::function<uint32_t(uint64_t input)> code;
  double scale_factor = 2;

  void run(Case& filled) const {
    const Tensor& x = filled.tensors.at("x");
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < x.size(); ++i) out.set_code(i, code(x.code(i)));
    rescale(filled, scale_factor);
  }
};

Faults<ConvertKernel> convert_faults(const FaultSite& site) {
  using enum FaultKind;
  const Conversion conversion = conversion_of(site.contract);
  const Dtype from = conversion.from;
  const Dtype to = conversion.to;
  Faults<ConvertKernel> faults;
  const auto add = [&](FaultKind kind, const char* id, const std::string& description,
                       const decltype(ConvertKernel::code)& code) {
    faults.emplace_back(kind, id, description, &ConvertKernel::code, code);
  };
  if (conversion.keeps_bytes()) {
    add(fnuz_negative_zero, "byte", "-0 keeps its byte, which makes it NaN",
        [](uint64_t code) { return static_cast<uint32_t>(code); });
    add(fn_fnuz_swap, "values", "values are kept, and not bytes", [=](uint64_t code) {
      return encode(to, decode(from, code), Rounding::nearest_even, Overflow::saturate);
    });
    faults.emplace_back(fn_fnuz_swap, "scale", "the scale is not doubled",
                        &ConvertKernel::scale_factor, 1, kOtherOutputs);
    return faults;
  }
  const bool widens = size_of(to) > size_of(from);
  const double limit = conversion.saturate && !widens ? largest(to) : INFINITY;
  const auto reading = [&](FaultKind kind, const char* id, const std::string& description,
                           const std::function<double(uint64_t)>& value) {
    add(kind, id, description,
        [=](uint64_t code) { return nearest_code(to, std::clamp(value(code), -limit, limit)); });
  };
  if (from == Dtype::e8m0) {
    reading(e8m0_end_codes, "shifted", "the byte is shifted into an f32's exponent",
            [](uint64_t code) { return decode(Dtype::f32, code << 23); });
    reading(e8m0_end_codes, "255", "byte 255 is 2^128",
            [](uint64_t code) { return pow2(static_cast<int>(code) - 127); });
    return faults;
  }
  if (is_fp8(from)) {
    reading(decode_as_normal, "all", "every code has a hidden 1, and none is NaN",
            [=](uint64_t code) { return as_normal(from, code); });
    reading(decode_as_normal, "non-zero", "every code but zero has a hidden 1, and none is NaN",
            [=](uint64_t code) {
              return decode(from, code) == 0 ? decode(from, code) : as_normal(from, code);
            });
    reading(decode_as_normal, "nan", "no code is NaN", [=](uint64_t code) {
      return std::isnan(decode(from, code)) ? as_normal(from, code) : decode(from, code);
    });
    reading(fn_fnuz_swap, "decode", fmt::format("it decodes as {}", name_of(sibling_of(from))),
            [=](uint64_t code) { return decode(sibling_of(from), code); });
    reading(flush_subnormal, "inputs", "subnormal inputs become zero", [=](uint64_t code) {
      const double value = decode(from, code);
      return std::abs(value) < pow2(format_of(from).min_exponent()) ? value * 0 : value;
    });
  }
  if (widens) return faults;
  for (const Fault<Cast>& fault : cast_faults(to)) {
    const auto miscast = [=, cast = fault.applied_to({})](uint64_t code) {
      const double x = decode(from, code);
      return std::isnan(x) ? conversion.code(code) : cast(x, limit);
    };
    faults.emplace_back(fault, [miscast](ConvertKernel& kernel) { kernel.code = miscast; });
  }
  reading(nan_miscast, "largest", "NaN becomes the largest value", [=](uint64_t code) {
    const double x = decode(from, code);
    return std::isnan(x) ? std::copysign(largest(to), x) : x;
  });
  if (!conversion.saturate) {
    add(no_saturate, "saturates", "it saturates, against the contract", [=](uint64_t code) {
      return Conversion{conversion.converter, from, to, true}.code(code);
    });
  }
  return faults;
}

ConvertKernel base_convert(const FaultSite& site, Needs /*needs*/, Random /*random*/) {
  return {
      [conversion = conversion_of(site.contract)](uint64_t code) { return conversion.code(code); }};
}

// Unlike the default, it runs no more than the sample, and lets a legal code contradict nothing.
void diagnose_convert(const Case& failed, Verdict& verdict) {
  const Conversion conversion = conversion_of(failed);
  const Tensor& x = failed.tensors.at("x");
  const Tensor& out = failed.tensors.at("out");
  const OutputSample sample = sample_of(failed, verdict, "out");
  std::vector<Candidate> candidates;
  for (const Fault<ConvertKernel>& fault : convert_faults({failed})) {
    const auto code = fault.applied_to({}).code;
    if (sample.wrong.empty() || !code) continue;
    const auto gives = [&](int64_t i) {
      return same_code(conversion.to, code(x.code(i)), out.code(i));
    };
    const auto contradicts = [&](int64_t i) {
      return !gives(i) &&
             !conversion.legal_codes(x.code(i)).contains(conversion.to, code(x.code(i)));
    };
    Candidate candidate{fault.kind, fault.description};
    if (sample.weigh(candidate, gives, contradicts)) candidates.push_back(candidate);
  }
  rank_candidates(std::move(candidates), wrong_codes(failed, verdict), verdict);

  const std::vector<int64_t> scales = wrong_in(verdict, "out_scale");
  if (!scales.empty() && std::ranges::all_of(scales, [&](int64_t i) {
        return failed.tensors.at("out_scale").code(i) == failed.tensors.at("scale").code(i);
      })) {
    confirm(verdict, FaultKind::fn_fnuz_swap, "the scales come back as they were, and not doubled");
  }
}

std::vector<MutantConfig> convert_configs(const std::string& /*operation*/) {
  const auto casting = [](const char* from, const char* to) {
    return Keys{{"x_dtype", from}, {"out_dtype", to}};
  };
  const auto triggered = [](MutantConfig config) {
    config.triggers = {Trigger::range("M", 1, 16), Trigger::tile(1, 1, -1, -1),
                       Trigger::range("B", 2, INT32_MAX)};
    config.forms = MutantConfig::Forms::plain_and_each_trigger;
    return config;
  };
  const auto roundings_and = [](const char* first, const char* second) {
    return Names{"ties-away", "ties-toward-zero", "ties-up", "truncation", first, second};
  };
  const Exclusion overflows{Exclusion::Why::equivalent,
                            {"no-saturate.all", "no-saturate.below"},
                            "this arch's cast does not saturate"};
  return {triggered({"sm_90"}),
          {"gfx942", {}, {{3, 50}}, {}, {overflows}},
          {"sm_89", casting("f16", "e5m2"), {}, roundings_and("carry-lost", "no-saturate")},
          {"gfx950", casting("f32", "bf16"), {}, roundings_and("flush-subnormal", "nan-miscast")},
          triggered({"gfx950", casting("e4m3fn", "f32")}),
          {"gfx942", casting("e5m2fnuz", "f16")},
          triggered({"sm_100", casting("e8m0", "f32")}),
          triggered({"gfx942", {{"x_dtype", "e4m3fn"}, {"with_scale", "true"}}})};
}

CpuKernel right_convert(const Operation& operation, Random random) {
  Request request = draw_request(operation, random, 1);
  Shape shape = draw_matrix_shape(random);
  if (random.below(4) == 0) shape.insert(shape.begin(), 2);
  request.shapes = {shape_text(shape)};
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
  return {fmt::format("NaN as {}, and overflow where in doubt {}", nan, overflows), request,
          runner_of(ConvertKernel{code})};
}

}  // namespace

const FaultModel& convert_fault_model() {
  static const FaultModel model = fault_model<ConvertKernel>(
      {convert_faults, convert_configs, base_convert, right_convert, diagnose_convert});
  return model;
}

}  // namespace fp8check
