// The ways in which attention goes wrong. The self-test runs them, and diagnosis tries them.
#pragma once

#include "faults/mutant.h"
#include "fp8check/case.h"
#include "ops/attention/cpu_kernel.h"

namespace fp8check {

struct AttentionFault {
  // What its wrong results depend on. A diagnosis has to try several of each.
  enum class Varies : uint8_t { little, with_tiles, with_splits };

  std::string kind, how;
  FlashFault fault{};
  Keys keys{};  // a contract that it breaks
  Varies varies = Varies::little;
  std::function<void(Attention&)> misread{};  // what it takes its inputs and contract for
  int64_t context = 141, head_size = 40;      // enough to show it

  // Those that a diagnosis tries.
  [[nodiscard]] std::vector<FlashSchedule> schedules() const;

  // The inputs as it reads them.
  [[nodiscard]] Attention view_of(Attention attention) const {
    if (misread) misread(attention);
    return attention;
  }
};

// With `paged`, those of a block table too.
const std::vector<AttentionFault>& attention_faults(bool paged);

// A kernel on the CPU, as a Specimen holds it.
std::function<void(Case&)> flash_runner(const FlashSchedule& schedule, const AttentionFault& fault);

void diagnose_attention(const Case& failed, Verdict& verdict);

}  // namespace fp8check
