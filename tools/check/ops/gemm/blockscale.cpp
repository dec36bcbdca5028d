#include "core/contract.h"
#include "ops/gemm/operation.h"
#include "quant/layout.h"

namespace fp8check {
namespace {

class Blockscale final : public GemmOperation {
 public:
  Blockscale()
      : GemmOperation({.name = "blockscale",
                       .summary = "FP8 GEMM with 1x128 activation scales and 128x128 weight scales",
                       .operands = fp8_dtypes(),
                       .golden_shape = {9, 136, 416}}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = GemmOperation::keys(arch);
    all.push_back({"block", {"128x128", "1x128", "64x64", "1x64", "32x32", "1x32"}});
    all.push_back({"scale_dtype", {"f32", "e8m0"}});
    return all;
  }

  void infer_keys(Case& partial) const override {
    GemmOperation::infer_keys(partial);
    for (const std::string name : {"a_scale", "b_scale"}) {
      const auto layout = partial.keys.find(name + "_layout");
      const auto tensor = partial.tensors.find(name);
      if ((layout != partial.keys.end() && needs_e8m0(parse_layout(layout->second))) ||
          (tensor != partial.tensors.end() && size_of(tensor->second.dtype()) == 1)) {
        partial.keys.try_emplace("scale_dtype", "e8m0");
        infer_row_blocks(partial, 128);
      }
    }
  }

  [[nodiscard]] ScaleBlocks scale_blocks(const Case& contract) const override {
    const bool e8m0 = contract.keys.at("scale_dtype") == "e8m0";
    return blocks_by_key(contract, e8m0 ? ScaleKind::e8m0 : ScaleKind::any);
  }
};

}  // namespace

const Operation& blockscale_operation() {
  static const Blockscale operation;
  return operation;
}

}  // namespace fp8check
