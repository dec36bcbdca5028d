// Computing a GEMM's output, and confirming it with exact arithmetic.
#include <fmt/format.h>

#include <cmath>

#include "core/contract.h"
#include "core/tensors.h"
#include "fast/gemm.h"
#include "fast/outputs.h"
#include "ops/gemm/judge.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

// Sums whose output codes are the correctly rounded ones.
std::vector<double> decisive_sums(const Gemm& gemm, const fast::Tile& tile) {
  if (auto certified = fast::certified_sums(gemm, tile)) return *certified;
  std::vector<double> sums;
  for (const Estimate& near : fast::estimate(gemm, tile)) {
    const int64_t column = GemmOutput::column(tile, std::ssize(sums));
    const bool decides = std::isfinite(near.sum + near.error) &&
                         output_code(gemm, column, near.sum - near.error) ==
                             output_code(gemm, column, near.sum + near.error);
    const int64_t row = GemmOutput::row(tile, std::ssize(sums));
    sums.push_back(decides ? near.sum : exact_sum(gemm, row, column));
  }
  return sums;
}

// False if too few rows repeat, or if a class's sums do not follow from those of its least row.
bool compute_by_class(const Gemm& gemm, const Schedule& schedule, Tensor& out) {
  const std::optional<fast::Repeats> repeats = fast::find_repeats(gemm);
  if (!repeats) return false;
  std::optional<std::vector<float>> sums = fast::certified_sums(gemm, *repeats);
  if (!sums && !repeats->scaled() && schedule.unit.evidence != Evidence::assumed) {
    const Gemm core = fast::select(gemm, repeats->a.least, repeats->b.least);
    sums.emplace(core.m() * core.n());
    fast::for_each_tile(core.m(), core.n(), [&](const fast::Tile& tile) {
      const std::vector<float> part = fast::replay(core, schedule, tile);
      for (int64_t i = 0; i < tile.rows; ++i) {
        std::copy_n(&part[i * tile.columns], tile.columns,
                    &(*sums)[(tile.row + i) * core.n() + tile.column]);
      }
    });
  }
  if (!sums) return false;
  fast::spread(*repeats, *sums, [&](std::span<const int64_t> rows, std::span<const float> least) {
    for (const int64_t row : rows) {
      fast::store_outputs(gemm, 0, least, repeats->a.factor[row],
                          out.data() + row * gemm.n() * size_of(out.dtype()));
    }
  });
  return true;
}

Schedule reference_schedule(const Gemm& gemm, const Unit& unit, bool unit_scales) {
  const Schedule usual = default_schedule(gemm, unit);
  const bool is_possible = usual.scaling != Schedule::Scaling::in_unit || unit_scales;
  return is_possible ? usual : Schedule{unit, gemm.block()};
}

bool default_unit_applies_scales(const Case& contract) {
  const Arch& arch = arch_of(contract);
  return arch.scales_in_unit() && default_unit(contract) == arch.fp8_unit();
}

void store_replayed(const Gemm& gemm, const Schedule& schedule, const fast::Tile& tile,
                    Tensor& out) {
  const std::vector<float> sums = fast::replay(gemm, schedule, tile);
  for (int64_t i = 0; i < tile.rows; ++i) {
    const int64_t first = (tile.row + i) * gemm.n() + tile.column;
    fast::store_outputs(gemm, tile.column, std::span(sums).subspan(i * tile.columns, tile.columns),
                        1, out.data() + first * size_of(out.dtype()));
  }
}

}  // namespace

Tensor output_of(const Case& filled, int64_t index) {
  const Tensor& out = filled.tensors.at("out");
  return out.size() == 0 ? Tensor(out.dtype(), {0, 0}) : matrix_in(out, index);
}

std::string compute_gemm(const Gemm& gemm, const Unit& unit, Tensor& out, bool unit_scales) {
  const bool assumed = unit.evidence == Evidence::assumed;
  const Schedule schedule = reference_schedule(gemm, unit, unit_scales);
  const auto compute = [&](const fast::Tile& tile) {
    if (!assumed) return store_replayed(gemm, schedule, tile, out);
    const std::vector<double> sums = decisive_sums(gemm, tile);
    for (int64_t i = 0; i < tile.size(); ++i) {
      const int64_t column = GemmOutput::column(tile, i);
      const double sum = std::isnan(sums[i]) ? NAN : sums[i];  // one NaN, on every CPU
      out.set_code(GemmOutput::row(tile, i) * gemm.n() + column, output_code(gemm, column, sum));
    }
  };
  if (!compute_by_class(gemm, schedule, out)) fast::for_each_tile(gemm.m(), gemm.n(), compute);
  if (assumed) return "the correctly rounded exact value, since this arch's rounding has no model";
  return fmt::format("{} ({})", describe(gemm, schedule), name_of(unit.evidence));
}

bool gemm_agrees_with_oracle(const Gemm& gemm, const Unit& unit, const Tensor& out) {
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t row = i / gemm.n();
    const int64_t column = i % gemm.n();
    if (ulp_distance(out.dtype(), out.code(i), oracle::gemm_output(gemm, row, column)) == 0)
      continue;
    if (unit.evidence == Evidence::assumed) return false;
    const Estimate limits = estimate(gemm, row, column);
    const double limit = is_narrow(unit) ? limits.narrow : limits.wide;
    const double rounding = ulp_at(out.dtype(), out.value(i)) / (gemm.contract.truncates() ? 1 : 2);
    if (!oracle::within(gemm, row, column, gemm.unscaled(out.value(i)),
                        limit + gemm.unscaled(rounding))) {
      return false;
    }
  }
  return true;
}

std::string GemmOperation::reference(Case& filled) const {
  const std::vector<Gemm> gemms = load(filled);
  const Unit unit = default_unit(filled);
  const bool unit_scales = default_unit_applies_scales(filled);
  std::string description;
  for (int64_t i = 0; i < std::ssize(gemms); ++i) {
    Tensor out = output_of(filled, i);
    description = compute_gemm(gemms[i], unit, out, unit_scales);
  }
  return description;
}

void GemmOperation::replay(Case& filled, const ScheduleChange& change) const {
  const std::vector<Gemm> gemms = load(filled);
  const Unit unit = default_unit(filled);
  const bool unit_scales = default_unit_applies_scales(filled);
  for (int64_t i = 0; i < std::ssize(gemms); ++i) {
    const Gemm& gemm = gemms[i];
    const Schedule schedule = change(gemm, reference_schedule(gemm, unit, unit_scales));
    Tensor out = output_of(filled, i);
    fast::for_each_tile(gemm.m(), gemm.n(),
                        [&](const fast::Tile& tile) { store_replayed(gemm, schedule, tile, out); });
  }
}

bool GemmOperation::agrees_with_oracle(const Case& computed) const {
  const std::vector<Gemm> gemms = load(computed);
  for (int64_t i = 0; i < std::ssize(gemms); ++i) {
    if (!gemm_agrees_with_oracle(gemms[i], default_unit(computed), output_of(computed, i))) {
      return false;
    }
  }
  return true;
}

// An FP8 output stands for its values without the result scale.
double GemmOperation::relative_error(const Case& filled) const {
  const Tensor& codes = filled.tensors.at("out");
  if (!is_fp8(codes.dtype())) return Operation::relative_error(filled);
  const Gemm gemm = load(filled).front();
  Case wide = filled;
  for (const std::string& key : fp8_output_keys()) wide.keys.erase(key);
  wide.tensors.erase("result_scale");
  wide.keys["out_dtype"] = "f32";
  Tensor& values = wide.tensors["out"] = Tensor(Dtype::f32, codes.shape());
  for (int64_t i = 0; i < codes.size(); ++i) values.set_value(i, gemm.unscaled(codes.value(i)));
  return Operation::relative_error(wide);
}

}  // namespace fp8check
