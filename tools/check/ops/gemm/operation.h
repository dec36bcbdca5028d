// What the GEMMs share. gemm_operation() describes each one.
#pragma once

#include <functional>

#include "core/operation.h"
#include "core/tensors.h"
#include "gemm/schedule.h"
#include "numerics/format_traits.h"

namespace fp8check {

// The values that an operation's scales can take.
enum class ScaleKind : uint8_t { none, e8m0, any };

// A block's extent if it spans its whole axis. Rows then share a scale across a batch too.
constexpr int64_t kWhole = int64_t{1} << 40;

// The elements under one scale.
struct ScaleBlocks {
  int64_t a_rows = kWhole, b_rows = kWhole, k = kWhole;
  ScaleKind kind = ScaleKind::none;
};

// What tells one GEMM from the others.
struct GemmVariant {
  std::string name, summary;
  std::vector<Dtype> operands;  // the default is the arch's e4m3 if that is here, or else the first
  bool batches = false;         // whether `a` and `b` may have leading dimensions
  bool fast = false;            // the default of `accumulate`, where the unit applies block scales
  int64_t k_multiple = 1;
  std::vector<Shape> model_shapes{};  // for the level `standard`, beside those of every GEMM
  Shape golden_shape{5, 40, 288};
  std::vector<Key> keys{};                                      // beside those of every GEMM
  void (*infer_keys)(Case& partial) = [](Case&) {};             // of those
  ScaleBlocks (*scale_blocks)(const Case& contract) = nullptr;  // if it has scales
};

// The keys that say how a GEMM's tensors are stored. GemmContract has those of its arithmetic.
struct GemmStorage {
  Dtype a, b;
  Layout b_layout, a_scale_layout, b_scale_layout;
  ScaleBlocks blocks;
  bool bias, batched, result_scale;
};

class GemmOperation final : public Operation {
 public:
  explicit GemmOperation(GemmVariant variant);

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override;
  void infer_keys(Case& partial) const override;
  [[nodiscard]] Signature signature_for(const Case& contract) const override;
  [[nodiscard]] ProbeTable probes(const Plan& plan) const override;
  std::string reference(Case& filled) const override;
  [[nodiscard]] Verdict judge(const Case& judged) const override;
  [[nodiscard]] bool agrees_with_oracle(const Case& computed) const override;
  [[nodiscard]] double relative_error(const Case& filled) const override;

  // As reference(), under the schedule that `change` makes of the reference's. It need not be
  // legal.
  using ScheduleChange = std::function<Schedule(const Gemm&, Schedule)>;
  void replay(Case& filled, const ScheduleChange& change) const;

  [[nodiscard]] const GemmVariant& variant() const { return variant_; }
  [[nodiscard]] ScaleBlocks scale_blocks(const Case& contract) const;
  [[nodiscard]] GemmStorage storage(const Case& contract) const;

  // The two halves of signature_for(), for an operation that converts its operands first.
  void check_keys(const Case& contract) const;
  [[nodiscard]] Signature declare(const Case& contract) const;

  // A Gemm for a shape [B,]M,N,K under the contract, with zero codes and bias, and scales of one.
  // A batch is stacked: the operands have B*M and B*N rows, but the bias has N.
  [[nodiscard]] Gemm blank(const Case& contract, const Shape& shape) const;

  // Makes a case's input tensors of a Gemm that blank() gave for the same shape.
  void store(const Gemm& stacked, const Shape& shape, Case& inputs) const;

  // One Gemm for each matrix of the output, or one empty Gemm if the output is empty.
  [[nodiscard]] std::vector<Gemm> load(const Case& inputs) const;

 private:
  GemmVariant variant_;
};

const GemmOperation& gemm_operation(std::string_view name);
inline const GemmOperation& gemm_operation_of(const Case& contract) {
  return gemm_operation(contract.kernel);
}

GemmContract gemm_contract(const Case& contract);

// The type in which a bias is generated.
inline Dtype bias_dtype(const GemmContract& contract) {
  return is_fp8(contract.out) ? Dtype::bf16 : contract.out;
}

// The keys that only an FP8 output has.
inline Names fp8_output_keys() { return {"result_scale", "result_scaling", "saturate"}; }

// Without this promise, any step may flush f32's subnormals.
bool keeps_f32_subnormals(const Case& contract);

// Between a tensor and scales or a bias. A uint8 tensor holds e8m0 codes.
std::vector<float> floats_of(const Tensor& tensor);

// Fills `out` as the unit's default schedule does, and says how. An assumed unit has no bits to
// give, so it gives the correctly rounded exact values. `unit_scales`: whether the unit can apply
// e8m0 scales. If not, it is emptied wherever they change.
std::string compute_gemm(const Gemm& gemm, const Unit& unit, Tensor& out, bool unit_scales = false);

// Whether exact arithmetic confirms what compute_gemm() gave.
bool gemm_agrees_with_oracle(const Gemm& gemm, const Unit& unit, const Tensor& out);

// The part of `out` that belongs to one of a case's Gemms.
Tensor output_of(const Case& filled, int64_t index);

const FaultModel& gemm_fault_model();

}  // namespace fp8check
