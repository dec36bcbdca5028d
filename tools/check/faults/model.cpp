#include "faults/model.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/random_data.h"
#include "faults/diagnosis.h"
#include "gemm/gemm.h"
#include "io/checksum.h"

namespace fp8check {
namespace {

bool is_among(const FaultInfo& fault, const Names& names) {
  return std::ranges::any_of(names, [&](const auto& name) { return fault.is_named_by(name); });
}

// A name that matches nothing would leave mutants out, or in, unnoticed.
void check_ids(const Request& request, const MutantConfig& config,
               const std::vector<FaultyKernel>& kernels) {
  Names names = config.only;
  for (const Exclusion& exclusion : config.except) {
    names.insert(names.end(), exclusion.faults.begin(), exclusion.faults.end());
  }
  std::set<std::string> ids;
  for (const FaultyKernel& kernel : kernels) {
    const FaultInfo& fault = kernel.fault;
    if (!ids.insert(fault.id).second) throw Error("two faults have the id " + fault.id);
    std::erase_if(names, [&](const std::string& name) { return fault.is_named_by(name); });
  }
  if (names.empty()) return;
  throw Error(fmt::format("{} has no fault {} under a config for {}", request.kernel,
                          fmt::join(names, " or "), request.arch));
}

Request request_for_fault(const Operation& operation, MutantConfig config, const FaultInfo& fault) {
  for (const auto& [key, value] : fault.keys) config.keys[key] = value;
  const Names dimensions = operation.dimensions();
  for (const auto& [name, length] : fault.lengths) {
    const size_t from_end = dimensions.size() - find_name("dimension", name, dimensions);
    for (Shape& shape : config.shapes) shape.at(shape.size() - from_end) = length;
  }
  return request_of(operation.name(), config.arch, config.keys, config.shapes);
}

std::vector<Trigger> triggers_for(const MutantConfig& config, const FaultInfo& fault) {
  std::vector<Trigger> able = config.triggers;
  std::erase_if(able, [&](const Trigger& trigger) { return (trigger.hides & fault.needs) != 0; });
  if (able.empty() || config.forms == MutantConfig::Forms::plain_and_each_trigger) return able;
  Random random = random_for(fault).fork(checksum("trigger"));
  return {one_of(random, able)};
}

void add_mutants(const Operation& operation, const MutantConfig& config, const FaultyKernel& kernel,
                 std::vector<Mutant>& mutants) {
  const FaultInfo& fault = kernel.fault;
  if ((fault.needs & kDiagnosisOnly) != 0) return;
  if (!config.only.empty() && !is_among(fault, config.only)) return;
  Mutant plain{fault.kind,
               fault.id,
               "",
               {fault.description, request_for_fault(operation, config, fault), kernel.wrong}};
  std::string if_triggered;
  for (const Exclusion& exclusion : config.except) {
    if (!is_among(fault, exclusion.faults)) continue;
    if (exclusion.why == Exclusion::Why::equivalent) return;
    if (exclusion.why == Exclusion::Why::not_caught) plain.not_caught = exclusion.reason;
    if_triggered = exclusion.reason;
  }
  if (config.forms != MutantConfig::Forms::triggered) mutants.push_back(plain);
  for (const Trigger& trigger : triggers_for(config, fault)) {
    Mutant& mutant = mutants.emplace_back(plain);
    mutant.trigger = trigger.id;
    mutant.not_caught = if_triggered;
    mutant.kernel.description += ", " + trigger.description;
    mutant.kernel.run = trigger.choosing(kernel.wrong, kernel.right);
  }
}

}  // namespace

FaultInfo::FaultInfo(FaultKind of_kind, const std::string& name, std::string words, Needs needed)
    : kind(of_kind), id(name_of(kind) + '.' + name), description(std::move(words)), needs(needed) {}

bool FaultInfo::is_named_by(const std::string& name) const {
  return ('.' + id + '.').find('.' + name + '.') != std::string::npos;
}

Random random_for(const FaultInfo& fault) { return Random(checksum(fault.id)); }

std::vector<MutantConfig> default_configs(const std::string& /*operation*/) {
  return {{.arch = "sm_90", .triggers = {Trigger::tile(16, 32, 0, 0)}}};
}

std::vector<Mutant> FaultModel::mutants(const Operation& operation) const {
  std::vector<Mutant> all;
  for (const MutantConfig& config : configs(operation.name())) {
    const Request request = request_of(operation.name(), config.arch, config.keys);
    const Shape shape = config.shapes.empty() ? Shape{} : config.shapes.back();
    const auto kernels = faulty_kernels({contract_of(request), shape, config.recipe});
    check_ids(request, config, kernels);
    for (const FaultyKernel& kernel : kernels) add_mutants(operation, config, kernel, all);
  }
  return all;
}

FaultModel with_defaults(FaultModel model,
                         const std::function<RunKernel(const FaultSite&, Random)>& base) {
  if (!model.right_kernel) {
    model.right_kernel = [base](const Operation& operation, Random random) {
      const Request request = draw_request(operation, random);
      return CpuKernel{"the CPU kernel", request, base({contract_of(request)}, random)};
    };
  }
  if (!model.diagnose) {
    model.diagnose = [kernels = model.faulty_kernels](const Case& failed, Verdict& verdict) {
      std::vector<OutputSample> samples;
      for (const ErrorMap& map : verdict.maps)
        samples.push_back(sample_of(failed, verdict, map.tensor));
      const Shape shape = find_operation(failed.kernel).lengths(failed);
      diagnose_by_running(kernels({failed, shape}), failed, samples, verdict);
    };
  }
  return model;
}

Request request_of(const std::string& operation, const std::string& arch, const Keys& keys,
                   const std::vector<Shape>& shapes) {
  Request request{operation, arch, {}, keys, Level::quick, 1, {}, {}};
  for (const Shape& shape : shapes) request.shapes.push_back(shape_text(shape));
  return request;
}

Request draw_request(const Operation& operation, Random& random, int64_t one_in) {
  const Arch& arch = one_of(random, all_archs());
  Request request = request_of(operation.name(), arch.name);
  for (const Key& key : operation.keys(arch)) {
    if (key.or_text || random.below(one_in) != 0) continue;
    Request drawn = request;
    drawn.keys[key.name] =
        key.or_number ? fmt::to_string(random.between(2, 8)) : one_of(random, key.choices);
    try {
      contract_of(drawn);
      request = drawn;
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the key keeps its default
    }
  }
  return request;
}

Shape draw_matrix_shape(Random& random, int most_rows, int64_t column_multiple) {
  const bool is_long = random.below(16) == 0;
  const int64_t columns = random.between(1, is_long ? 5000 : 300);
  return {random.between(1, is_long ? 2 : most_rows), round_up(columns, column_multiple)};
}

}  // namespace fp8check
