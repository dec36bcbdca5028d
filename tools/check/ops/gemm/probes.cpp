#include "ops/gemm/probes.h"

#include "ops/gemm/probes/parts.h"

namespace fp8check {

std::vector<ExactProbe> exact_probes(const ProbeSetting& setting) {
  gemm_probes::ProbeList list;
  add_operand_probes(setting, list);
  add_scale_probes(setting, list);
  add_precision_probes(setting, list);
  return list.probes;
}

}  // namespace fp8check
