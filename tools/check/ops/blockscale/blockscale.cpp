#include "ops/gemm/gemm_operation.h"

namespace fp8check {
namespace {

class Blockscale final : public GemmOperation {
 public:
  [[nodiscard]] std::string name() const override { return "blockscale"; }
  [[nodiscard]] std::string summary() const override {
    return "FP8 GEMM with 1x128 activation scales and 128x128 weight scales";
  }

  [[nodiscard]] std::vector<Key> keys(const Arch& arch) const override {
    std::vector<Key> all = GemmOperation::keys(arch);
    all.push_back({"block", {"128x128", "1x128", "64x64", "1x64", "32x32", "1x32"}});
    return all;
  }

  [[nodiscard]] ScaleBlocks scale_blocks(const Case& contract) const override {
    const std::string& block = contract.keys.at("block");
    return {1, std::stoll(block), std::stoll(block.substr(block.find('x') + 1)), ScaleKind::any};
  }
};

}  // namespace

const Operation& blockscale_operation() {
  static const Blockscale operation;
  return operation;
}

}  // namespace fp8check
