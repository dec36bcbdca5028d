// One way in which a kernel goes wrong. The self-test runs it, and a diagnosis tries it.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "fp8check/case.h"
#include "judge/fault_kind.h"
#include "numerics/format_traits.h"

namespace fp8check {

// What a fault needs in order to show, as a set of bits. No trigger that takes one away is put on
// it.
using Needs = uint32_t;
constexpr Needs kCertainElements = 1;  // such as the last row, which a part of the output may lack
constexpr Needs kOtherOutputs = 2;     // than "out"
constexpr Needs kDiagnosisOnly = 4;  // it is one more choice of a fault's parameters, and no mutant

// For the needs that an operation defines for itself.
constexpr Needs own_need(int index) { return 8U << index; }

struct FaultInfo {
  FaultKind kind;
  // "KIND.NAME", unique in its list. It alone chooses the fault's mutants, and seeds them.
  std::string id;
  std::string description;  // only ever printed
  Needs needs = 0;
  // What its mutants change in a request: keys for a contract that it breaks, and lengths, by their
  // dimension's name, that are enough to show it.
  Keys keys{};
  std::map<std::string, int64_t> lengths{};

  FaultInfo(FaultKind of_kind, const std::string& name, std::string words, Needs needed = 0);

  // Whether this is its id, or some consecutive words of that, such as its kind. Dots part the
  // words.
  [[nodiscard]] bool is_named_by(const std::string& name) const;
};

template <class Kernel>
struct Fault : FaultInfo {
  using Inject = std::function<void(Kernel&)>;
  Inject inject;

  Fault(FaultInfo info, Inject change) : FaultInfo(std::move(info)), inject(std::move(change)) {}
  Fault(FaultKind of_kind, const std::string& name, std::string words, Inject change,
        Needs needed = 0)
      : Fault({of_kind, name, std::move(words), needed}, std::move(change)) {}

  // A fault that sets one member of the kernel.
  template <class Member, class Owner>
  Fault(FaultKind of_kind, const std::string& name, std::string words, Member Owner::*member,
        std::type_identity_t<Member> value, Needs needed = 0)
      : Fault({of_kind, name, std::move(words), needed},
              [member, value = std::move(value)](Kernel& kernel) { kernel.*member = value; }) {}

  [[nodiscard]] Kernel applied_to(Kernel kernel) const {
    inject(kernel);
    return kernel;
  }

  // The same fault in a larger kernel. `part` is a member of that, or a function that returns one.
  template <class Whole, class Part>
  [[nodiscard]] Fault<Whole> within(Part part) const {
    return {*this, [part, change = inject](Whole& whole) { change(std::invoke(part, whole)); }};
  }
};

// Of two faults that give the same output, a diagnosis names the earlier first.
template <class Kernel>
using Faults = std::vector<Fault<Kernel>>;

using RunKernel = std::function<void(Case&)>;  // fills in the outputs, which exist and are zero

// A kernel with a fault, and the same kernel without it.
struct FaultyKernel {
  FaultInfo fault;
  RunKernel wrong, right;
};

}  // namespace fp8check
