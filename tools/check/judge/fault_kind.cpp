#include "judge/fault_kind.h"

#include "numerics/names.h"

// The second step lets the list be expanded before it is quoted.
#define FP8CHECK_QUOTE(...) #__VA_ARGS__
#define FP8CHECK_TEXT_OF(list) FP8CHECK_QUOTE(list)

namespace fp8check {
namespace {

const Names& fault_kind_names() {
  static const Names names = [] {
    Names all(1);
    for (const char letter : std::string_view(FP8CHECK_TEXT_OF(FP8CHECK_FAULT_KINDS))) {
      if (letter == ',') all.emplace_back();
      if (letter != ',' && letter != ' ') all.back() += letter == '_' ? '-' : letter;
    }
    return all;
  }();
  return names;
}

}  // namespace

const std::string& name_of(FaultKind kind) { return fault_kind_names()[static_cast<size_t>(kind)]; }

FaultKind parse_fault_kind(const std::string& name) {
  return static_cast<FaultKind>(find_name("fault", name, fault_kind_names()));
}

}  // namespace fp8check
