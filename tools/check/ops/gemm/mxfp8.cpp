#include "core/contract.h"
#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

class Mxfp8 final : public GemmOperation {
 public:
  // With the common shapes, M takes each value that SGLang's DeepSeek-V4.1 does.
  Mxfp8()
      : GemmOperation({.name = "mxfp8",
                       .summary = "FP8 GEMM with an e8m0 scale for each 32 of K",
                       .operands = fp8_dtypes(),
                       .fast = true,
                       .k_multiple = 32,
                       .model_shapes = {{12, 1856, 1280}, {24, 512, 5120}, {96, 576, 1280}}}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = GemmOperation::keys(arch);
    all.push_back({"block", {"32x32", "1x32"}});
    return all;
  }

  void infer_keys(Case& partial) const override {
    GemmOperation::infer_keys(partial);
    infer_row_blocks(partial, 32);
  }

  [[nodiscard]] ScaleBlocks scale_blocks(const Case& contract) const override {
    return blocks_by_key(contract, ScaleKind::e8m0);
  }
};

}  // namespace

const Operation& mxfp8_operation() {
  static const Mxfp8 operation;
  return operation;
}

}  // namespace fp8check
