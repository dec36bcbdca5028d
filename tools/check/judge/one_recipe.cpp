#include "judge/one_recipe.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "judge/comparison.h"

namespace fp8check {

void hold_to_one_recipe(std::span<Verdict> cases) {
  const auto counts = [](const Verdict& verdict) {
    return verdict.status == Status::pass && !verdict.recipes.empty();
  };
  std::map<std::string, int> fits;
  for (const Verdict& verdict : cases) {
    for (const std::string& recipe : verdict.recipes) fits[recipe] += counts(verdict) ? 1 : 0;
  }
  if (fits.empty()) return;
  const auto best = std::max_element(
      fits.begin(), fits.end(), [](const auto& x, const auto& y) { return x.second < y.second; });
  for (Verdict& verdict : cases) {
    if (!counts(verdict) ||
        std::count(verdict.recipes.begin(), verdict.recipes.end(), best->first) > 0) {
      continue;
    }
    // Attention lists kinds of p_scale: a value with its key, or else a phrase.
    const std::string& name = best->first;
    const bool is_recipe = name.find("p_scale") == std::string::npos;
    add_fault(verdict, "",
              fmt::format("no one {} fits every case: {} others follow {}, and this one does not",
                          is_recipe ? "recipe" : "p_scale", best->second, name));
    if (!verdict.repeat.empty() && name.find(' ') == std::string::npos) {
      verdict.repeat += (is_recipe ? " --set recipe=" : " --set ") + name;
    }
  }
}

}  // namespace fp8check
