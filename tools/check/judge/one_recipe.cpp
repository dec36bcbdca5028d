#include "judge/one_recipe.h"

#include <fmt/format.h>

#include <map>

#include "judge/comparison.h"

namespace fp8check {
namespace {

// A choice is the name of a recipe, unless it names another key that the contract leaves open. Then
// it is KEY=VALUE, or a phrase for a set of values.
std::string key_of_choice(const Verdict& verdict, const std::string& choice) {
  for (const auto& [key, value] : verdict.contract) {
    if (value == "any" && choice.find(key) != std::string::npos) return key;
  }
  return "recipe";
}

}  // namespace

void hold_to_one_recipe(std::span<Verdict> cases) {
  const auto counts = [](const Verdict& verdict) {
    return verdict.status == Status::pass && !verdict.recipes.empty();
  };
  std::map<std::string, int> fits;
  for (const Verdict& verdict : cases) {
    for (const std::string& recipe : verdict.recipes) fits[recipe] += counts(verdict) ? 1 : 0;
  }
  if (fits.empty()) return;
  const auto& [name, count] =
      *std::ranges::max_element(fits, {}, [](const auto& fit) { return fit.second; });
  for (Verdict& verdict : cases) {
    if (!counts(verdict) || std::ranges::count(verdict.recipes, name) > 0) continue;
    const std::string key = key_of_choice(verdict, name);
    add_failure(verdict,
                fmt::format("no one {} fits every case: {} others follow {}, and this one does not",
                            key, count, name));
    if (!verdict.repeat.empty() && name.find(' ') == std::string::npos) {
      verdict.repeat +=
          name.starts_with(key + '=') ? " --set " + name : fmt::format(" --set {}={}", key, name);
    }
  }
}

}  // namespace fp8check
