#include "operation.h"

namespace fp8check {

const Operation& blockscale_operation();
const Operation& mma_operation();

const std::vector<const Operation*>& all_operations() {
  static const std::vector<const Operation*> operations{
      &blockscale_operation(),
      &mma_operation(),
  };
  return operations;
}

const Operation& find_operation(std::string_view name) {
  Names names;
  for (const Operation* operation : all_operations()) names.push_back(operation->name());
  return *all_operations()[find_name("kernel", name, names)];
}

}  // namespace fp8check
