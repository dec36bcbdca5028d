#include "report/catalog.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>

#include "core/contract.h"
#include "core/meanings.h"
#include "core/profile.h"
#include "core/recipe_keys.h"
#include "fp8check/check.h"

namespace fp8check {
namespace {

constexpr size_t kListWidth = 100;
constexpr const char* kListedArch = "gfx950";  // whose defaults are shown, unless one is named

Arch as_measured(const Arch& arch, const Profile* profile) {
  return profile != nullptr && profile->arch.name == arch.name ? profile->arch : arch;
}

// `start`, and then the words, in lines that all begin where `start` ends.
std::string wrapped(const std::string& start, std::string_view words) {
  std::string text;
  std::string line = start;
  std::istringstream stream{std::string(words)};
  for (std::string word; stream >> word;) {
    if (line.size() > start.size() && line.size() + 1 + word.size() > kListWidth) {
      text += line + '\n';
      line.assign(start.size(), ' ');
    }
    line += (line.size() > start.size() ? " " : "") + word;
  }
  return text + line + '\n';
}

Case listed_contract(Request request) {
  if (request.arch.empty())
    request.arch = request.profile ? request.profile->arch.name : kListedArch;
  return contract_of(request);
}

// Such as "[M,K] e4m3fn".
std::string form_of(const TensorDeclaration& tensor, const Signature& signature) {
  Names dtypes;
  for (const Dtype dtype : tensor.dtypes) dtypes.emplace_back(name_of(dtype));
  return fmt::format("{} {}", spelled(tensor.axes, signature.dimensions), fmt::join(dtypes, "|"));
}

std::string describe_tensors(const Signature& signature, const Case& contract) {
  size_t name_width = 0;
  size_t form_width = 0;
  for (const TensorDeclaration& tensor : signature.tensors) {
    name_width = std::max(name_width, tensor.name.size());
    form_width = std::max(form_width, form_of(tensor, signature).size());
  }
  std::string text = "Tensors (a division rounds up, and the outputs' names start with out):\n";
  for (const TensorDeclaration& tensor : signature.tensors) {
    std::string meaning(meaning_of_tensor(contract.kernel, tensor.name));
    if (tensor.only_if && !tensor.is_in(contract)) {
      meaning += fmt::format(" Only with {}={}.", tensor.only_if->key, tensor.only_if->value);
    }
    if (tensor.layout != Layout::row_major) {
      meaning += fmt::format(" This is its shape before {0}_layout={1} is applied.", tensor.name,
                             contract.keys.at(tensor.name + "_layout"));
    }
    text += wrapped(fmt::format("  {:<{}}  {:<{}}  ", tensor.name, name_width,
                                form_of(tensor, signature), form_width),
                    meaning);
  }
  return text;
}

std::string describe_key(const Key& key, const Case& contract) {
  Names values = key.choices;
  if (const auto set = contract.keys.find(key.name); set != contract.keys.end()) {
    std::erase(values, set->second);
    values.insert(values.begin(), set->second);
  } else {
    values.front().insert(0, "(not set) ");
  }
  if (key.or_number) values.emplace_back("or a number");
  if (key.or_text) values.emplace_back("or other text");
  const std::string start = fmt::format("  {:<17}", key.name);
  return wrapped(start, fmt::to_string(fmt::join(values, ", "))) +
         wrapped(std::string(start.size() + 2, ' '), meaning_of_key(contract.kernel, key.name));
}

}  // namespace

std::string version() { return FP8CHECK_VERSION; }

std::string overview_of_kernels() {
  std::string text = "Kernels (--kernel):\n";
  for (const Operation* operation : all_operations()) {
    text += fmt::format("  {:<16} {}\n", operation->name(), operation->summary());
  }
  text += '\n' + wrapped("Archs (--arch): ",
                         fmt::format("{}, any other sm_ or gfx name, or a GPU's name such as H100 "
                                     "or MI355X",
                                     fmt::join(names_in(all_archs()), ", ")));
  return text + R"(
fp8check list KERNEL     its tensors, shapes, contract keys and adapters, and a function to copy
fp8check list archs      each arch's GPUs, FP8 format and matrix instructions; the back ends
fp8check list adapters   the kernels of vLLM, SGLang, aiter and others that --impl can run
fp8check list --verbose  every kernel's keys, with the archs and the adapters
)";
}

std::string describe_archs(const Profile* profile) {
  std::string text =
      "Archs, with their FP8 format and FP8 matrix instructions. fp8check's model of an "
      "instruction's\nrounding is measured on hardware, taken from published work, or assumed:\n";
  for (const Arch& arch : all_archs()) {
    Names units;
    for (const Unit& unit : units_for(as_measured(arch, profile), arch.e4m3, arch.e4m3)) {
      units.push_back(fmt::format("{} ({})", unit.name, name_of(unit.evidence)));
    }
    text +=
        fmt::format("  {:<8} {:<9} {}\n", arch.name, name_of(arch.e4m3), fmt::join(units, ", "));
    if (arch.products.empty()) continue;
    text += wrapped("           also: ", fmt::to_string(fmt::join(arch.products, " ")));
  }
  text += "  Any other, such as sm_103 or gfx1250, has no model, and is judged as gfx950 is.\n";
  return text + "\nBack ends: auto, device, emulated (each runs the built-in kernel), cublaslt\n";
}

std::string describe_kernel(const Request& request) {
  const Case contract = listed_contract(request);
  const Operation& operation = find_operation(contract.kernel);
  const Signature signature = operation.signature_for(contract);
  std::string text = fmt::format("{}: {}\n\nDimensions (--shape {}):\n", operation.name(),
                                 operation.summary(), fmt::join(operation.dimensions(), "x"));
  for (const Dimension& dimension : signature.dimensions) {
    text += fmt::format("  {:<5} {}", dimension.name,
                        meaning_of_dimension(contract.kernel, dimension.name));
    if (dimension.is_batch) text += "; it may be left out, and is ... in a tensor's shape";
    if (dimension.multiple > 1) text += fmt::format("; a multiple of {}", dimension.multiple);
    if (!dimension.multiple_of.empty()) text += "; a multiple of " + dimension.multiple_of;
    text += '\n';
  }
  text += '\n' + describe_tensors(signature, contract);
  text += fmt::format("\nContract keys (--set KEY=VALUE), with {} for {} first:\n",
                      request.keys.empty() ? "the default" : "your value or the default",
                      contract.arch);
  // A recipe's many parameters come last.
  const Names parameters = names_in(with_recipe_keys(RecipeUse::quantizer));
  std::vector<Key> keys = operation.keys(arch_of(contract));
  std::ranges::stable_partition(
      keys, [&](const Key& key) { return std::ranges::count(parameters, key.name) == 0; });
  for (const Key& key : keys) text += describe_key(key, contract);
  return text;
}

std::string function_to_copy(const Request& request) {
  const Case contract = listed_contract(request);
  const Signature signature = find_operation(contract.kernel).signature_for(contract);
  Names inputs;
  Names outputs;
  for (const TensorDeclaration& tensor : signature.tensors) {
    if (tensor.is_in(contract)) (is_output(tensor.name) ? outputs : inputs).push_back(tensor.name);
  }
  Names parameters = inputs;
  parameters.insert(parameters.end(), outputs.begin(), outputs.end());
  // A kernel takes these as arguments, and is compiled for the others.
  for (const char* key : {"eps", "softmax_scale", "p_scale"}) {
    if (contract.keys.contains(key)) parameters.emplace_back(key);
  }
  std::string name = contract.kernel;
  std::ranges::replace(name, '-', '_');
  std::string flags = request.arch.empty() ? "" : " --arch " + contract.arch;
  for (const auto& entry : request.keys) {
    flags += fmt::format(" --set {}={}", entry.first, contract.keys.at(entry.first));
  }
  return fmt::format(
      "A function to copy into kernels.py. It gets torch tensors, or numpy arrays if it uses "
      "numpy.\nA parameter that is named after a contract key gets the key's value.\n\n"
      "{}    ...  # Run your kernel here, and have it write into {}.\n\n"
      "This checks it{}:\n\nfp8check --kernel {} --impl kernels.py:{}{}\n",
      wrapped("def " + name + '(', fmt::format("{}):", fmt::join(parameters, ", "))),
      fmt::join(outputs, " and "), request.arch.empty() ? " (without a GPU, add --arch cpu)" : "",
      contract.kernel, name, flags);
}

std::string catalog(const Profile* profile) {
  std::string text =
      fmt::format("Kernels, with their shapes and keys (defaults first, for {}):\n", kListedArch);
  for (const Operation* operation : all_operations()) {
    text += fmt::format("  {}  {}\n      {}\n", operation->name(),
                        fmt::join(operation->dimensions(), "x"), operation->summary());
    for (const Key& key : operation->keys(as_measured(find_arch(kListedArch), profile))) {
      text += fmt::format("      {}={}{}\n", key.name, fmt::join(key.choices, "|"),
                          key.or_number ? "|NUMBER"
                          : key.or_text ? "|TEXT"
                                        : "");
    }
  }
  return text + '\n' + describe_archs(profile);
}

}  // namespace fp8check
