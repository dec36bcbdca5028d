#include "ops/gemm/mutants.h"

#include <fmt/format.h>

#include <cmath>
#include <set>
#include <sstream>

#include "core/contract.h"
#include "core/random_data.h"
#include "core/tensors.h"
#include "fast/gemm.h"
#include "faults/trigger.h"
#include "io/checksum.h"
#include "ops/gemm/diagnosis.h"
#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

template <class Fill>
void for_each_matrix(Case& filled, const Fill& fill) {
  const std::vector<Gemm> gemms = gemm_operation_of(filled).load(filled);
  for (int64_t i = 0; i < std::ssize(gemms) && filled.tensors.at("out").size() > 0; ++i) {
    fill(gemms[i], gemms.front(), matrix_in(filled.tensors.at("out"), i));
  }
}

// An arch's own units, or where they are unknown, anything that is legal.
Unit random_unit(const Case& contract, Random& random) {
  if (const auto demanded = demanded_unit(contract)) return *demanded;
  std::vector<Unit> units = units_of(contract);
  const bool unknown = units.empty() || units.front().evidence == Evidence::assumed;
  if (unknown && is_fp8(dtype_key(contract, "a_dtype"))) {
    units = {narrow_stand_in(),
             find_arch("sm_89").fp8_unit(),
             find_arch("gfx942").fp8_unit(),
             {"18-bit", OneWindow{32, 18, 18, -133}, Evidence::assumed}};
  }
  if (!is_integer(dtype_key(contract, "a_dtype"))) units.push_back(exact_stand_in());
  return one_of(random, units);
}

// The schedules of real kernels, which can also scale last, or in the unit.
Schedule random_schedule(const Gemm& gemm, ScaleKind scales, const Unit& unit, Random random) {
  using S = Schedule;
  for (;;) {
    S schedule{unit, one_of<int64_t>(random, {0, 32, 64, 128, 128, 256})};
    if (gemm.a.groups == 1) schedule.scaling = static_cast<S::Scaling>(random.below(3));
    if (scales == ScaleKind::e8m0 && gemm.a.groups > 1 && !is_narrow(unit) &&
        random.below(2) == 0) {
      schedule.scaling = S::Scaling::in_unit;
    }
    schedule.order = static_cast<S::Order>(random.below(3));
    schedule.fused = random.below(2) == 0;
    schedule.slice = random.below(2) * round_up(ceil_div(gemm.k(), random.between(2, 9)), kCut);
    schedule.reduction = static_cast<S::Reduction>(random.below(3));
    schedule.partials = schedule.slice > 0 ? gemm.contract.partials : Dtype::f32;
    schedule.bias = static_cast<S::Bias>(random.below(2));
    if (fault_of(gemm, schedule).empty()) return schedule;
  }
}

// Dequantizes both operands to f32, and adds their products one by one.
void multiply_in_f32(const Gemm& gemm, Tensor out) {
  const auto dequantized = [&](const Operand& operand) {
    std::vector<float> values(operand.codes.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) {
      values[i] = static_cast<float>(code_value(operand, i)) *
                  operand.scale(i / gemm.k(), gemm.group_at(i % gemm.k()));
    }
    return values;
  };
  const std::vector<float> a = dequantized(gemm.a);
  const std::vector<float> b = dequantized(gemm.b);
  for (int64_t i = 0; i < out.size(); ++i) {
    const int64_t column = i % gemm.n();
    const float* x = &a[i / gemm.n() * gemm.k()];
    const float* y = &b[column * gemm.k()];
    float sum = 0;
    for (int64_t k = 0; k < gemm.k(); ++k) sum += x[k] * y[k];
    out.set_code(i, output_code(gemm, column, sum + static_cast<float>(bias_in_sum(gemm, column))));
  }
}

std::vector<Trials> blockscale_trials() {
  const Keys bias{{"bias", "true"}};
  return {{"gfx950", {"18x136x552"}, {}},
          {"sm_90", {"9x40x96", "1x144x416"}, {}, 2},
          {"gfx942", {"17x144x544"}, {{"out_dtype", "f16"}, {"b_layout", "preshuffle-16x16"}}, 5},
          {"sm_90", {"1x40x104"}, {}, 3},
          {"sm_90", {"6x40x160"}, {{"f32_subnormals", "kept"}}, 1, {"flush-subnormal"}},
          {"sm_90", {"18x160x296"}, bias, 1, {"bias-misplaced"}}};
}

std::vector<Trials> mxfp8_trials() {
  const Keys shuffled{{"block", "1x32"}, {"a_scale_layout", "aiter-shuffle"}};
  return {{"gfx950", {"18x40x160"}, {{"block", "1x32"}}},
          {"sm_100", {"5x40x64", "1x40x96"}, {}, 4},
          {"gfx950", {"4x16x576"}, shuffled, 1, {"padding-consumed"}}};
}

std::vector<Trials> a8w8_trials() {
  const Keys tensors{{"a_scale_per", "tensor"}, {"b_scale_per", "tensor"}};
  return {{"gfx950", {"2x12x32x200"}, {{"bias", "true"}}},
          {"sm_90", {"5x24x64", "1x24x168"}, tensors, 3},
          {"gfx942", {"12x24x200"}, {{"a_dtype", "int8"}}, 4},
          {"sm_90", {"18x40x1024"}, {}, 1, {"no-promotion"}}};
}

std::vector<Trials> a16w16_trials() {
  return {{"gfx950", {"2x12x32x648"}, {{"bias", "true"}}},
          {"sm_90", {"5x24x64", "1x40x200"}, {{"a_dtype", "f16"}}, 3}};
}

Shape lengths_in(const std::string& shape) {
  Shape lengths;
  std::istringstream fields(shape);
  for (std::string field; std::getline(fields, field, 'x');) lengths.push_back(std::stoll(field));
  return lengths;
}

}  // namespace

void run_gemm_kernel(const GemmKernel& kernel, Case& filled) {
  for_each_matrix(filled, [&](const Gemm& gemm, const Gemm& first, const Tensor& out) {
    kernel.multiply(kernel.hooks.first_scales ? with_scales_of(gemm, first) : gemm, out);
  });
}

GemmKernel random_gemm_kernel(const Case& contract, Random random) {
  const GemmContract freedoms = gemm_contract(contract);
  GemmKernel kernel{random_unit(contract, random)};
  const bool long_runs = !freedoms.promoted || !is_narrow(kernel.unit);
  kernel.run_length = one_of<int64_t>(random, {32, 64, 128, 128, long_runs ? kWhole : 128});
  kernel.partials = freedoms.partials;
  kernel.splits = random.between(1, freedoms.splits > 0 ? static_cast<int>(freedoms.splits) : 5);
  // Both of these make more slices.
  kernel.uneven = freedoms.splits == 0 && random.below(2) == 0;
  kernel.order = static_cast<GemmKernel::Order>(random.below(freedoms.splits == 0 ? 3 : 2));
  kernel.f64 = random.below(4) == 0;
  kernel.bias_first = random.below(2) == 0;
  kernel.scaling = static_cast<Schedule::Order>(random.below(3));
  kernel.fused = random.below(2) == 0;
  return kernel;
}

std::function<void(Case&)> random_right_gemm(const Case& contract, Random random,
                                             std::string& how) {
  const GemmKernel kernel = random_gemm_kernel(contract, random.fork(0));
  const int64_t sort = random.below(8);
  if (sort == 0 && !demanded_unit(contract) && !is_integer(dtype_key(contract, "a_dtype"))) {
    how = "a plain f32 loop";
    return [](Case& filled) {
      for_each_matrix(filled, [](const Gemm& gemm, const Gemm&, const Tensor& out) {
        multiply_in_f32(gemm, out);
      });
    };
  }
  if (sort < 5) {
    how = fmt::format("{}, {} runs of {} in {} slices", kernel.unit.name,
                      kernel.uneven ? "uneven" : "even", kernel.run_length, kernel.splits);
    return [kernel](Case& filled) { run_gemm_kernel(kernel, filled); };
  }
  how = kernel.unit.name + ", a random schedule";
  return [unit = kernel.unit, random](Case& filled) {
    const ScaleKind scales = gemm_operation_of(filled).scale_blocks(filled).kind;
    for_each_matrix(filled, [&](const Gemm& gemm, const Gemm&, Tensor out) {
      const std::vector<float> sums = fast::replay(
          gemm, random_schedule(gemm, scales, unit, random), {0, 0, gemm.m(), gemm.n()});
      for (int64_t i = 0; i < out.size(); ++i)
        out.set_code(i, output_code(gemm, i % gemm.n(), sums[i]));
    });
  };
}

Request draw_request(const Operation& operation, Random& random) {
  const Arch& arch = one_of(random, all_archs());
  Request request = request_of(operation.name(), arch.name, {}, {});
  for (const Key& key : operation.keys(arch)) {
    if (random.below(3) != 0) continue;
    Keys drawn = request.keys;
    drawn.try_emplace(key.name, key.or_number ? fmt::to_string(random.between(2, 8))
                                              : one_of(random, key.choices));
    try {
      contract_of(request_of(request.kernel, request.arch, {}, drawn));
      request.keys = drawn;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the key keeps its default
    }
  }
  return request;
}

std::string draw_shape(bool batched, int64_t n_multiple, int64_t k_multiple, Random& random) {
  const bool is_long = random.below(8) == 0;
  const int m = random.below(4) == 0 ? 1 : random.between(2, is_long ? 6 : 24);
  const int n = random.between(1, is_long ? 24 : batched ? 48 : 150);
  const int k = is_long ? random.between(1024, 8000) : random.between(1, 700);
  return fmt::format("{}{}x{}x{}", batched ? "2x" : "", m, round_up(n, n_multiple),
                     round_up(k, k_multiple));
}

std::vector<Specimen> gemm_mutants(const std::string& kernel, const Trials& trials,
                                   const Case& product, const GemmRunner& run) {
  const GemmOperation& operation = gemm_operation_of(product);
  const Shape shape = lengths_in(trials.shapes.back());
  const bool batched = shape.size() > 3;
  const Gemm blank = operation.blank(product, Shape(shape.end() - 3, shape.end()));
  const int64_t m = blank.m();
  std::vector<Trigger> gates{Trigger::tile(16, 128, 0, -1)};
  if (batched) gates.push_back(Trigger::slice("batch entry", 0, 1, 1));
  // The other shapes are there to be right.
  if (trials.shapes.size() > 1) gates = {Trigger::range("M", m, m)};

  std::vector<Specimen> mutants;
  std::set<std::string> triggered_kinds;
  int64_t turn = 0;
  for (const GemmFault& fault : gemm_faults(site_of(product, blank, batched))) {
    const bool wanted =
        (trials.kinds.empty() || std::ranges::count(trials.kinds, fault.kind) > 0) &&
        (trials.reads_a || !fault.reads_a);
    if (!wanted || fault.use == GemmFault::Use::search || turn++ % trials.every != 0) continue;
    const GemmKernel right = random_gemm_kernel(product, Random(checksum(fault.how)));
    GemmKernel wrong = right;
    fault.inject(wrong);
    const Specimen mutant{fault.kind, fault.how,
                          request_of(kernel, trials.arch, trials.shapes, trials.keys),
                          [=](Case& filled) { run(wrong, filled); }};
    const auto add_triggered = [&](const Trigger& gate) {
      mutants.push_back(triggered(
          mutant, [=](Case& filled) { run(right, filled); }, gate));
    };
    if (trials.shapes.size() > 1) {
      add_triggered(gates.front());
      continue;
    }
    mutants.push_back(mutant);
    if (fault.use == GemmFault::Use::anywhere && triggered_kinds.insert(fault.kind).second) {
      add_triggered(gates[triggered_kinds.size() % gates.size()]);
    }
  }
  return mutants;
}

static std::vector<Specimen> mutants_of_gemm(const Operation& operation) {
  const std::string name = operation.name();
  const std::map<std::string, std::vector<Trials>> tables{{"blockscale", blockscale_trials()},
                                                          {"mxfp8", mxfp8_trials()},
                                                          {"a8w8", a8w8_trials()},
                                                          {"a16w16", a16w16_trials()}};
  std::vector<Specimen> all;
  for (const Trials& trials : tables.at(name)) {
    const Case contract = contract_of(request_of(name, trials.arch, {}, trials.keys));
    for (Specimen& mutant : gemm_mutants(name, trials, contract, run_gemm_kernel))
      all.push_back(std::move(mutant));
  }
  if (name != "a16w16") {
    const Request demanding = request_of(name, "sm_90", {"18x40x512"}, {{"unit", "wgmma"}});
    all.push_back(
        {"silent-fallback", "the operands are widened to f16", demanding,
         [](Case& filled) { run_gemm_kernel({find_arch("sm_90").fp8_units().back()}, filled); }});
  }
  return all;
}

static Specimen legal_gemm(const Operation& operation, Random random) {
  Specimen kernel;
  Request& request = kernel.request = draw_request(operation, random);
  const Case contract = contract_of(request);
  const GemmVariant& traits = gemm_operation_of(contract).traits();
  const bool tiled = contract.keys.at("b_layout") != "row-major";
  request.shapes = {draw_shape(traits.batches && contract.keys.at("batched") == "true",
                               tiled ? 16 : 1, tiled ? 32 : traits.k_multiple, random)};
  kernel.run = random_right_gemm(contract, random.fork(1), kernel.how);
  return kernel;
}

const FaultModel& gemm_fault_model() {
  static const FaultModel model{mutants_of_gemm, legal_gemm, diagnose_gemm_case};
  return model;
}

}  // namespace fp8check
