// Where a contract leaves a recipe open, each case may fit another one, though none describes the
// kernel. These functions hold all the cases of one kernel, under one contract, to one.
#pragma once

#include <span>

#include "fp8check/case.h"
#include "fp8check/report.h"

namespace fp8check {

// Whether it is a named recipe, with nothing fitted.
inline bool is_named(const RecipeChoice& choice) {
  return choice.fitted.empty() && choice.most_floor == 0;
}

// As a report names it, and the keys that declare it.
std::string label_of(const RecipeChoice& choice);
Keys keys_of(const RecipeChoice& choice);

// Fails the cases that the commonest choice does not fit, and names in the others what they share.
void hold_to_one_recipe(std::span<Verdict> cases);

// For two calls on one case, both of which passed. `verdict` keeps what they share, or else fails.
void hold_calls_to_one_recipe(Verdict& verdict, const Verdict& other);

// For cases that come one at a time, and whose verdicts cannot wait for the rest.
class RecipeSoFar {
 public:
  // It starts from what most of these share.
  explicit RecipeSoFar(std::span<const Verdict> first);

  // Whether hold() has anything to ask of this case.
  static bool concerns(const Verdict& verdict);

  // Fails a case that shares no choice with those before it.
  void hold(Verdict& verdict);

 private:
  std::vector<RecipeChoice> shared_;
  int64_t cases_ = 0;  // that share them
};

}  // namespace fp8check
