#include "reference/gemm_cases.h"

#include <fmt/format.h>

#include <cmath>

#include "numerics/format_traits.h"
#include "support/property.h"

namespace fp8check::testing {
namespace {

using enum Dtype;

enum class Data : uint8_t { bell, any_code, subnormal, same_sign, mirrored, waves, crumbs };
enum class Scales : uint8_t { one, powers_of_two, ordinary, extreme, opposed };

double any_finite(Dtype dtype, Random& random) {
  const double x = decode(dtype, random.bits() >> (64 - format_of(dtype).bits));
  return std::isfinite(x) ? x : 0;
}

double draw_value(Data data, Dtype dtype, int64_t k, bool is_a, Random& random) {
  const double size = dtype == int8 ? 30 : 4;
  switch (data) {
    case Data::any_code:
      return any_finite(dtype, random);
    case Data::subnormal:
      return is_a ? ulp_at(dtype, 0) * random.between(-3, 3) : size * random.normal();
    case Data::same_sign:
      return size * (1 + random.uniform());
    case Data::waves:
      return size * (1 + random.uniform()) * (is_a && k / 128 % 2 == 1 ? -1 : 1);
    case Data::crumbs:  // a large product, then ones just under the last bit of its window
      return k % 128 == 0 ? 128 : is_a ? 1.75 : 1;
    default:
      return size * random.normal();
  }
}

Tensor draw_codes(Data data, Dtype dtype, int64_t rows, int64_t k, bool is_a, Random& random) {
  Tensor codes(dtype, {rows, k});
  for (int64_t i = 0; i < codes.size(); ++i) {
    const bool mirrored = data == Data::mirrored && i % k > k / 2;
    codes.set_value(i, mirrored ? codes.value(i - k / 2) * (is_a ? -1 : 1)
                                : draw_value(data, dtype, i % k, is_a, random));
  }
  return codes;
}

float draw_scale(Scales scales, int tilt, Random& random) {
  const double mantissa = 1 + random.uniform();
  switch (scales) {
    case Scales::one:
      return 1;
    case Scales::powers_of_two:
      return std::ldexp(1.0F, random.between(-8, 8));
    case Scales::ordinary:
      return static_cast<float>(std::ldexp(random.sign() * mantissa, random.between(-6, -4)));
    case Scales::extreme:
      return static_cast<float>(std::ldexp(mantissa, random.between(-140, 70)));
    default:
      return static_cast<float>(std::ldexp(mantissa, tilt + random.between(-2, 2)));
  }
}

// The contract and the number of scales, for operands that are already there.
void draw_contract(Gemm& gemm) {
  gemm.group = draw_from<int64_t>({gemm.k(), 128, 64, 32});
  gemm.a.groups = gemm.b.groups = ceil_div(gemm.k(), gemm.group);
  gemm.contract.out = draw_from({f32, bf16, f16});
  gemm.contract.promoted = draw(0, 2) < 2;
  gemm.contract.partials = draw_from({f32, f32, f32, f32, bf16, f16});
  gemm.contract.splits = draw_from({0, 2, 8});
  gemm.contract.bias_after_round = draw(0, 4) == 4;
}

Dtype draw_dtype() { return draw_from({e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, f16, bf16, int8}); }

}  // namespace

Gemm dot_product(Dtype dtype, const std::vector<double>& a, const std::vector<double>& b) {
  const auto operand = [&](const std::vector<double>& values) {
    Tensor codes(dtype, {1, std::ssize(values)});
    for (int64_t k = 0; k < codes.size(); ++k) codes.set_value(k, values[k]);
    return Operand{codes, {1}};
  };
  return {operand(a), operand(b), std::ssize(a), {}, {.out = f32}};
}

void set_scales(Gemm& gemm, int64_t group, const std::vector<float>& a_scales, float b_scale) {
  gemm.group = group;
  gemm.a.groups = gemm.b.groups = std::ssize(a_scales);
  gemm.a.scales = a_scales;
  gemm.b.scales.assign(a_scales.size(), b_scale);
}

Gemm draw_gemm(int64_t m, int64_t n) {
  const Dtype dtype = draw_dtype();
  const int64_t k = draw(1, draw_from({40, 300, 1100}));
  const auto data = static_cast<Data>(draw(0, 6));
  const auto scales = static_cast<Scales>(draw(0, 4));
  Random random(draw_seed());

  Gemm gemm;
  gemm.a.codes = draw_codes(data, dtype, m, k, true, random);
  gemm.b.codes =
      draw_codes(data, dtype == e5m2 && draw_flag() ? e4m3fn : dtype, n, k, false, random);
  draw_contract(gemm);
  gemm.b.rows_per_scale = draw(1, n);
  const int tilt = random.between(-120, 120);
  for (int64_t i = 0; i < m * gemm.a.groups; ++i) {
    gemm.a.scales.push_back(draw_scale(scales, tilt, random));
  }
  for (int64_t i = 0; i < ceil_div(n, gemm.b.rows_per_scale) * gemm.b.groups; ++i) {
    gemm.b.scales.push_back(draw_scale(scales, -tilt, random));
  }
  const double bias = draw_from({0.0, 0.0, 1.0, 1e6, 0x1p-140});
  for (int64_t i = 0; bias != 0 && i < n; ++i) {
    gemm.bias.push_back(static_cast<float>(bias * random.normal()));
  }
  return gemm;
}

Gemm draw_nearly_exact_gemm() {
  const Dtype dtype = draw_dtype();
  const int64_t k = draw(1, 600);
  const int64_t terms = draw_from({3, 8, 30, 200});
  const auto spread = static_cast<int>(draw(0, 7));
  const auto scale_spread = draw_from({0, 2, 10});
  const auto scale_bits = draw_from({0, 0, 3, 8});
  const bool signs = draw_flag();
  Random random(draw_seed());

  // A third of the cases sit near an end of the f32 range.
  const auto shift = [&] { return draw(0, 5) == 5 ? random.between(-125, 115) : 0; };
  const int p_scale = dtype == bf16 ? shift() : 0;
  std::vector<double> a(k);
  std::vector<double> b(k);
  for (int64_t i = 0; i < terms; ++i) {
    const int64_t at = random.below(k);
    const int low = dtype == int8 ? 0 : -3;
    a[at] = std::ldexp(random.between(1, 3), p_scale + low + random.between(0, spread));
    b[at] = std::ldexp(signs ? random.sign() : 1, low + random.between(0, spread));
  }
  Gemm gemm = dot_product(dtype, a, b);
  draw_contract(gemm);
  const int a_shift = shift();
  const int b_shift = shift();
  std::vector<float> scales(gemm.a.groups);
  for (float& scale : scales) {
    scale = std::ldexp(static_cast<float>(2 * random.below(1 << scale_bits) + 1),
                       a_shift - scale_bits - random.between(0, scale_spread));
  }
  set_scales(gemm, gemm.group, scales, std::ldexp(1.0F, b_shift));
  if (draw_flag()) gemm.bias = {std::ldexp(3.0F, random.between(-16, 14))};
  if (dtype != int8 && draw(0, 9) == 9) gemm.a.codes.set_value(random.below(k), INFINITY);
  return gemm;
}

std::string describe_case(const Gemm& gemm) {
  const GemmContract& contract = gemm.contract;
  return fmt::format(
      "{} K={} group={} promoted={} partials={} splits={} sa=[{:a}] sb=[{:a}] bias=[{:a}] late={}",
      name_of(gemm.a.codes.dtype()), gemm.k(), gemm.group, contract.promoted,
      name_of(contract.partials), contract.splits, fmt::join(gemm.a.scales, ","),
      fmt::join(gemm.b.scales, ","), fmt::join(gemm.bias, ","), contract.bias_after_round);
}

}  // namespace fp8check::testing
