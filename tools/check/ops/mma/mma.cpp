// The bare matrix instruction: out = c + a * transpose(b), as one chain in ascending k. It has no
// freedom, so on a known unit every bit is fixed.
#include <fmt/format.h>

#include <cstring>

#include "contract.h"
#include "fast/multiply.h"
#include "judge/tally.h"
#include "ops/gemm/answers.h"
#include "ops/gemm/bound.h"
#include "ops/gemm/family.h"
#include "ops/gemm/judge.h"
#include "ops/mma/probes.h"

namespace fp8check {
namespace {

// The tensors of a case, with the batch dimensions folded into the rows.
struct Operands {
  const Tensor &a, &b, &c;
  int64_t m, n, k;
  int64_t rows;  // of a and of c, in all

  explicit Operands(const Case& from)
      : a(from.tensors.at("a")),
        b(from.tensors.at("b")),
        c(from.tensors.at("c")),
        m(*(a.shape().end() - 2)),
        n(c.shape().back()),
        k(a.shape().back()),
        rows(n == 0 ? 0 : c.size() / n) {}

  [[nodiscard]] Tensor row_of(const Tensor& tensor, int64_t row) const {
    const int64_t length = tensor.shape().back();
    return tensor.view(tensor.dtype(), {1, length}, row * length * size_of(tensor.dtype()));
  }
  [[nodiscard]] Tensor weights_for(int64_t row) const {
    return b.view(b.dtype(), {n, k}, row / m * n * k * size_of(b.dtype()));
  }

  // One row, as a GEMM whose sum stays in the unit and starts from a bias.
  [[nodiscard]] Gemm as_gemm(int64_t row) const {
    Gemm gemm{{row_of(a, row), {1}}, {weights_for(row), {1}, n}, k, {}, {Dtype::f32, false}};
    for (int64_t j = 0; j < n; ++j) gemm.bias.push_back(static_cast<float>(c.value(row * n + j)));
    return gemm;
  }
};

Tensor chain(const Operands& in, const Unit& unit) {
  Tensor out = Tensor::copy_of(in.c.dtype(), in.c.shape(), in.c.data());
  const int64_t stride = in.k * size_of(in.a.dtype());
  fast::parallel_for(in.rows, [&](int64_t row) {
    const fast::Panel a{{in.a.dtype(), in.row_of(in.a, row).data()}, 1, stride};
    const fast::Panel b{{in.b.dtype(), in.weights_for(row).data()}, in.n, stride};
    if (out.dtype() == Dtype::f32) {
      std::vector<float> sums(in.n);
      std::memcpy(sums.data(), in.row_of(out, row).data(), in.n * sizeof(float));
      fast::multiply(unit, a, b, in.k, sums.data());
      std::memcpy(in.row_of(out, row).data(), sums.data(), in.n * sizeof(float));
      return;
    }
    for (int64_t j = 0; j < in.n; ++j) {
      const auto c = static_cast<uint32_t>(out.code(row * in.n + j));
      out.set_code(row * in.n + j, dot(unit, a.first, b.part(j, 1, 0).first, in.k, out.dtype(), c));
    }
  });
  return out;
}

Verdict replayed(const Operands& in, const Tensor& out, const Unit& unit) {
  const Tensor expected = chain(in, unit);
  Tally tally("out", out);
  for (int64_t i = 0; i < out.size(); ++i) tally.add(i, {static_cast<uint32_t>(expected.code(i))});
  Verdict verdict = tally.verdict(Method::replay);
  verdict.evidence = name_of(unit.evidence);
  if (verdict.wrong == 0) verdict.schedule = unit.name + ": one chain";
  verdict.unit = unit.name;
  return verdict;
}

Verdict judge_on_known_units(const Case& judged) {
  const Operands in(judged);
  const std::optional<Unit> demanded = demanded_unit(judged);
  std::vector<Verdict> tried;
  Names fitting;
  for (const Unit& unit : units_of(judged)) {
    tried.push_back(replayed(in, judged.tensors.at("out"), unit));
    if (tried.back().wrong == 0) fitting.push_back(unit.name);
  }
  const auto rank = [&](const Verdict& verdict) {
    return std::pair(demanded && verdict.unit != demanded->name, verdict.wrong);
  };
  Verdict best = *std::min_element(tried.begin(), tried.end(),
                                   [&](const auto& x, const auto& y) { return rank(x) < rank(y); });
  if (fitting.empty()) best.notes.push_back("compared with the unit " + best.unit);
  const bool tells = !fitting.empty() && (fitting.size() < tried.size() || tried.size() == 1);
  best.unit = tells ? fmt::to_string(fmt::join(fitting, " or ")) : "undetermined";
  if (demanded && best.wrong > 0 && tells) {
    add_fault(best, "silent-fallback", fallback_note(demanded->name, best.unit));
  }
  return best;
}

Verdict judge_on_assumed_unit(const Case& judged) {
  const Operands in(judged);
  const Tensor& out = judged.tensors.at("out");
  std::vector<Verdict> parts(std::max<int64_t>(in.rows, 1),
                             Tally("out", out).verdict(Method::exact));
  fast::parallel_for(in.rows, [&](int64_t row) {
    const Gemm gemm = in.as_gemm(row);
    const Tensor got = in.row_of(out, row);
    const GemmOutput output{gemm, got, {exact_stand_in()}, std::nullopt};
    std::optional<Verdict> exact = judge_if_exact(output);
    Schedule noisiest = default_schedule(gemm, narrow_stand_in());
    noisiest.bias = Schedule::Bias::first;
    parts[row] = exact ? *exact : judge_by_bound(output, noisiest, Likeness::unknown);
    for (WrongElement& wrong : parts[row].worst) {
      wrong.index = index_in(out.shape(), row * in.n + wrong.index[1]);
    }
  });
  Verdict verdict = combine(parts);
  verdict.unit = "undetermined";
  verdict.evidence = name_of(Evidence::assumed);
  return verdict;
}

class Mma final : public Operation {
 public:
  [[nodiscard]] std::string name() const override { return "mma"; }
  [[nodiscard]] std::string summary() const override {
    return "the bare matrix instruction: one chain from c, in ascending k";
  }
  [[nodiscard]] Names dimensions() const override { return {"M", "N", "K"}; }
  [[nodiscard]] Names inputs() const override { return {"a", "b", "c"}; }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Dtype> dtypes = fp8_dtypes();
    dtypes.insert(dtypes.end(), {Dtype::f16, Dtype::bf16, Dtype::int8});
    return {{"a_dtype", dtype_choices(arch.e4m3, dtypes), "a"},
            {"b_dtype", dtype_choices(arch.e4m3, dtypes), "b"},
            {"out_dtype", {"f32", "f16", "int32"}, "c"},
            unit_key()};
  }

  void infer_keys(Case& partial) const override {
    const auto a = partial.keys.find("a_dtype");
    if (a == partial.keys.end() || is_fp8(parse_dtype(a->second))) return;
    partial.keys.try_emplace("b_dtype", a->second);
    if (a->second == "int8") partial.keys.try_emplace("out_dtype", "int32");
  }

  void check_keys(const Case& contract) const override {
    const Unit unit = default_unit(contract);
    const Dtype out = dtype_key(contract, "out_dtype");
    const bool fits = (out == Dtype::int32) == std::holds_alternative<IntegerStep>(unit.family) &&
                      (out != Dtype::f16 || std::holds_alternative<OneWindow>(unit.family));
    if (units_of(contract).empty() || !fits) {
      throw Error(fmt::format("{} has no matrix instruction for {} times {} into {}", contract.arch,
                              contract.keys.at("a_dtype"), contract.keys.at("b_dtype"),
                              name_of(out)));
    }
  }

  [[nodiscard]] std::map<std::string, TensorSpec> outputs(const Case& inputs) const override {
    const Shape& a = tensor_of(inputs, "a").shape();
    const Shape& b = tensor_of(inputs, "b").shape();
    if (a.size() < 2 || a.size() != b.size() || a.back() != b.back() ||
        !std::equal(a.begin(), a.end() - 2, b.begin())) {
      throw Error(
          fmt::format("tensors 'a' and 'b' must be [...,M,K] and [...,N,K], but are {} and {}",
                      to_string(a), to_string(b)));
    }
    TensorSpec out{dtype_key(inputs, "out_dtype"), a};
    out.shape.back() = b[b.size() - 2];
    expect_tensor(inputs, "c", {out.dtype}, out.shape, "for this 'a' and 'b'");
    return {{"out", out}};
  }

  [[nodiscard]] Names stridable(const Case& /*inputs*/) const override {
    return {"a", "b", "c", "out"};
  }
  [[nodiscard]] int64_t multiply_adds(const Case& inputs) const override {
    const Operands in(inputs);
    return in.c.size() * in.k;
  }
  [[nodiscard]] std::vector<Probe> probes(const Plan& plan) const override {
    return mma_probes(plan);
  }

  std::string reference(Case& filled) const override {
    const Operands in(filled);
    const Unit unit = default_unit(filled);
    Tensor& out = filled.tensors.at("out");
    std::string how = fmt::format("{}: one chain ({})", unit.name, name_of(unit.evidence));
    if (unit.evidence != Evidence::assumed) out = chain(in, unit);
    for (int64_t row = 0; row < in.rows && unit.evidence == Evidence::assumed; ++row) {
      Tensor part = in.row_of(out, row);
      how = compute_gemm(in.as_gemm(row), unit, part);
    }
    return how;
  }

  [[nodiscard]] Verdict judge(const Case& judged) const override {
    return default_unit(judged).evidence == Evidence::assumed ? judge_on_assumed_unit(judged)
                                                              : judge_on_known_units(judged);
  }

  [[nodiscard]] Shape golden_shape() const override { return {16, 24, 128}; }
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override {
    const Operands in(computed);
    bool agrees = true;
    for (int64_t row = 0; row < in.rows && agrees; ++row) {
      agrees = gemm_agrees_with_oracle(in.as_gemm(row), default_unit(computed),
                                       in.row_of(computed.tensors.at("out"), row));
    }
    return agrees;
  }
};

}  // namespace

const Operation& mma_operation() {
  static const Mma operation;
  return operation;
}

}  // namespace fp8check
