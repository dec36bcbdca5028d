// The example of docs/developing.md:
// out[M,N] = a[M,N] * a_scale[M,1] + b[M,N] * b_scale[1], in f32 or wider.
#include "core/contract.h"
#include "core/plan.h"
#include "faults/model.h"
#include "judge/comparison.h"
#include "oracle/oracle.h"

namespace fp8check {
namespace {

struct Inputs {
  explicit Inputs(const Case& from)
      : a(from.tensors.at("a")),
        a_scale(from.tensors.at("a_scale")),
        b(from.tensors.at("b")),
        b_scale(from.tensors.at("b_scale")) {}

  Tensor a, a_scale, b, b_scale;
  int64_t columns = a.shape()[1];
};

// The exact value of an element, and the range that a right kernel holds before its last rounding.
Interval sum_at(const Inputs& in, int64_t i) {
  const Interval x{in.a.value(i) * in.a_scale.value(i / in.columns)};
  const Interval y{in.b.value(i) * in.b_scale.value(0)};
  return sum_in_any_order(std::array{x.held(), y.held()});
}

void fill_realistic(const Case& made, Random random) {
  const Inputs in(made);
  for (Tensor codes : {in.a, in.b}) {
    for (int64_t i = 0; i < codes.size(); ++i) codes.set_value(i, 50 * random.normal());
  }
  for (Tensor scales : {in.a_scale, in.b_scale}) {
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, (1 + random.uniform()) / 64);
  }
}

// Subnormals, the largest values and NaN too.
void fill_any_codes(const Case& made, Random random) {
  fill_realistic(made, random.fork(0));
  for (Tensor codes : {made.tensors.at("a"), made.tensors.at("b")}) {
    for (int64_t i = 0; i < codes.size(); ++i) codes.set_code(i, random.below(256));
  }
}

// Scales that are powers of two make the sums exact, and many fall halfway between two outputs.
void fill_ties(const Case& made, Random random) {
  fill_realistic(made, random.fork(0));
  for (Tensor scales : {made.tensors.at("a_scale"), made.tensors.at("b_scale")}) {
    for (int64_t i = 0; i < scales.size(); ++i) scales.set_value(i, pow2(-random.between(0, 6)));
  }
}

struct Kernel {
  Rounding rounding = Rounding::nearest_even;
  Dtype product_dtype = Dtype::f32;
  bool scales_by_row = true;
  bool scales_b = true;

  void run(Case& filled) const {
    const Inputs in(filled);
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      const double a_scale = in.a_scale.value(scales_by_row ? i / in.columns : 0);
      const double b_scale = scales_b ? in.b_scale.value(0) : 1;
      const double x = round_to(product_dtype, in.a.value(i) * a_scale);
      const double y = round_to(product_dtype, in.b.value(i) * b_scale);
      out.set_code(i, encode(out.dtype(), round_to(Dtype::f32, x + y), rounding, Overflow::ieee));
    }
  }
};

Faults<Kernel> faults(const FaultSite& site) {
  using enum FaultKind;
  return {
      {truncation, "out", "it truncates", &Kernel::rounding, Rounding::toward_zero},
      {ties_away, "out", "ties round away from zero", &Kernel::rounding, Rounding::nearest_away},
      {narrow_intermediate, "products", "each product is rounded to the output's format",
       &Kernel::product_dtype, dtype_key(site.contract, "out_dtype")},
      {scale_wrong_slot, "a", "every row takes the first scale", &Kernel::scales_by_row, false},
      {scale_ignored, "b", "b is not scaled", &Kernel::scales_b, false}};
}

const FaultModel& add_faults() {
  static const FaultModel model = fault_model<Kernel>({faults});
  return model;
}

class ScaledAdd : public Operation {
 public:
  ScaledAdd() : Operation({"scaled-add", "the sum of two scaled matrices", {5, 37}, add_faults}) {}

  std::vector<Key> keys(const Arch& arch) const override {
    const Names fp8 = dtype_choices(arch.e4m3, fp8_dtypes());
    return {{"a_dtype", fp8, "a"}, {"b_dtype", fp8, "b"}, {"out_dtype", {"bf16", "f16"}, "out"}};
  }

  Signature signature_for(const Case& contract) const override {
    return {.dimensions = {{"M", 70, 16384}, {"N", 420, 32768}},
            .tensors = {{"a", {dtype_key(contract, "a_dtype")}, {"M", "N"}, kStrided},
                        {"a_scale", {Dtype::f32}, {"M", 1}},
                        {"b", {dtype_key(contract, "b_dtype")}, {"M", "N"}, kStrided},
                        {"b_scale", {Dtype::f32}, {1}},
                        {"out", {dtype_key(contract, "out_dtype")}, {"M", "N"}}}};
  }

  ProbeTable probes(const Plan& /*plan*/) const override {
    return each_kind_at(
        {{"realistic", fill_realistic}, {"ties", fill_ties}, {"any-codes", fill_any_codes, true}},
        {{{{35, 1003}, {1, 7}}}, {{{512, 7168}}, Level::standard}});
  }

  std::string reference(Case& filled) const override {
    const Inputs in(filled);
    Tensor& out = filled.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) out.set_value(i, sum_at(in, i).value);
    return "summed in f64, and rounded to nearest even";
  }

  Verdict judge(const Case& judged) const override {
    const Inputs in(judged);
    return judge_intervals(judged, "out", Method::bound, [&](int64_t i) { return sum_at(in, i); });
  }

  bool agrees_with_oracle(const Case& computed) const override {
    const Inputs in(computed);
    const Tensor& out = computed.tensors.at("out");
    for (int64_t i = 0; i < out.size(); ++i) {
      const std::pair x{in.a.value(i), in.a_scale.value(i / in.columns)};
      const std::pair y{in.b.value(i), in.b_scale.value(0)};
      const uint32_t exact = oracle::sum_of_products(out.dtype(), {x, y}, Rounding::nearest_even);
      if (ulp_distance(out.dtype(), out.code(i), exact) != 0) return false;
    }
    return true;
  }
};

}  // namespace

const Operation& scaled_add_operation() {
  static const ScaledAdd operation;
  return operation;
}

}  // namespace fp8check
