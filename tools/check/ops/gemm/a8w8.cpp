#include "ops/gemm/operation.h"

namespace fp8check {
namespace {

class A8w8 final : public GemmOperation {
 public:
  using enum Dtype;

  A8w8()
      : GemmOperation({.name = "a8w8",
                       .summary = "FP8 or int8 GEMM with a scale for each tensor, token or channel",
                       .operands = {e4m3fn, e5m2, e4m3fnuz, e5m2fnuz, int8},
                       .batches = true}) {}

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = GemmOperation::keys(arch);
    all.push_back({"a_scale_per", {"token", "tensor"}});
    all.push_back({"b_scale_per", {"channel", "tensor"}});
    return all;
  }

  void infer_keys(Case& partial) const override {
    GemmOperation::infer_keys(partial);
    for (const std::string name : {"a_scale", "b_scale"}) {
      const auto scale = partial.tensors.find(name);
      const auto layout = partial.keys.find(name + "_layout");
      if (scale != partial.tensors.end() && scale->second.size() == 1 &&
          scale->second.shape().size() <= 2 &&
          (layout == partial.keys.end() || layout->second == "row-major")) {
        partial.keys.try_emplace(name + "_per", "tensor");
      }
    }
  }

  [[nodiscard]] ScaleBlocks scale_blocks(const Case& contract) const override {
    const auto rows = [&](const char* key) {
      return contract.keys.at(key) == "tensor" ? kWhole : 1;
    };
    return {rows("a_scale_per"), rows("b_scale_per"), kWhole, ScaleKind::any};
  }
};

}  // namespace

const Operation& a8w8_operation() {
  static const A8w8 operation;
  return operation;
}

}  // namespace fp8check
