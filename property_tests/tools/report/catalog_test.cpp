// `fp8check list`.
#include <gmock/gmock.h>

#include <sstream>

#include "core/contract.h"
#include "core/meanings.h"
#include "tools/command.h"
#include "tools/each_operation.h"

namespace fp8check::testing::catalog_test {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

using Meanings = OnEachOperation;

TEST_P(Meanings, EveryDimensionTensorAndKeyHasOne) {
  const std::string& kernel = GetParam()->name();
  for (const std::string& name : GetParam()->dimensions()) {
    EXPECT_NE(meaning_of_dimension(kernel, name), "") << name;
  }
  Request request = request_for(kernel, "sm_90");
  for (const Key& key : GetParam()->keys(find_arch("sm_90"))) {
    EXPECT_NE(meaning_of_key(kernel, key.name), "") << key.name;
    if (key.name == "quant") request.keys["quant"] = "token";  // which adds tensors
  }
  for (const TensorDeclaration& tensor : GetParam()->signature_for(contract_of(request)).tensors) {
    EXPECT_NE(meaning_of_tensor(kernel, tensor.name), "") << tensor.name;
  }
}

INSTANTIATE_TEST_SUITE_P(Each, Meanings, ::testing::ValuesIn(all_operations()), operation_name);

using List = Command;

TEST_F(List, FitsAScreenAndNamesEveryKernel) {
  const std::string text = expect_status(0, "list");
  EXPECT_LE(std::ranges::count(text, '\n'), 30);
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) EXPECT_LE(line.size(), 100) << line;
  for (const Operation* operation : all_operations()) {
    EXPECT_THAT(text, HasSubstr("\n  " + operation->name() + ' '));
  }
  EXPECT_THAT(expect_status(0, "list --verbose"),
              AllOf(HasSubstr("|vllm-cuda|"), HasSubstr("mfma (assumed)"), HasSubstr("Adapters")));
}

TEST_F(List, DescribesAKernelUnderItsArchAndKeys) {
  EXPECT_THAT(expect_status(0, "list blockscale"),
              AllOf(ContainsRegex(R"(b_scale +\[N/128,K/128\] f32)"),
                    ContainsRegex("accumulate +promoted, fast\n +promoted: the tensor core"),
                    HasSubstr("def blockscale(a, b, a_scale, b_scale, out):")));
  EXPECT_THAT(expect_status(0, "list blockscale --arch mi300x --set block=64x64 --set bias=true"),
              AllOf(HasSubstr("[M,K] e4m3fnuz"), HasSubstr("[N/64,K/64]"),
                    ContainsRegex("block +64x64, 128x128"), HasSubstr("b_scale, bias, out):"),
                    HasSubstr("--arch gfx942 --set bias=true --set block=64x64\n")));
  expect_refusal("list blockscale --set acumulate=fast", "did you mean 'accumulate'?");
  expect_refusal("list --set bias=true", "need a kernel");
}

TEST_F(List, SuggestsOnlyWhatIsNear) {
  expect_refusal("list blokscale", "did you mean 'blockscale'?");
  expect_refusal("list gemm", "did you mean 'blockscale' or 'mxfp8' or 'a8w8' or 'a16w16'?");
  expect_refusal("list paged", "did you mean 'paged-store' or 'paged-attention'?");
  expect_refusal("list adapter", "did you mean 'adapters'?");
  for (const char* far : {"mla", "attention --set softcap=30", "a8w8 --set block=1x128"}) {
    EXPECT_THAT(expect_status(2, std::string("list ") + far), Not(HasSubstr("did you mean")));
  }
}

}  // namespace
}  // namespace fp8check::testing::catalog_test
