#include "judge/one_recipe.h"

#include <fmt/format.h>

#include <map>
#include <set>
#include <sstream>

#include "judge/comparison.h"

namespace fp8check {
namespace {

using Choices = std::vector<RecipeChoice>;

// The same in two choices that differ at most in the size of a fitted floor.
std::string identity_of(const RecipeChoice& choice) {
  return choice.roundings + '|' + choice.recipe + '|' + choice.fitted +
         (choice.most_floor > 0 ? "|" : "");
}

// Attention has only `recipes`, each of which is KEY=VALUE, or a phrase for a set of values.
Choices choices_of(const Verdict& verdict) {
  if (verdict.status != Status::pass) return {};
  if (!verdict.choices.empty()) return verdict.choices;
  Choices choices;
  for (const std::string& name : std::set(verdict.recipes.begin(), verdict.recipes.end())) {
    if (name.find("p_scale") != std::string::npos) choices.push_back({name});
  }
  return choices;
}

// In the order of the first.
Choices shared_by(const Choices& first, const Choices& second) {
  std::map<std::string, const RecipeChoice*> others;
  for (const RecipeChoice& choice : second) others[identity_of(choice)] = &choice;
  Choices shared;
  for (RecipeChoice choice : first) {
    const auto found = others.find(identity_of(choice));
    if (found == others.end()) continue;
    const RecipeChoice& other = *found->second;
    choice.least_floor = std::max(choice.least_floor, other.least_floor);
    choice.most_floor = std::min(choice.most_floor, other.most_floor);
    choice.all_floored = choice.all_floored && other.all_floored;
    if (choice.floor.empty()) choice.floor = other.floor;
    if (choice.least_floor <= choice.most_floor) shared.push_back(std::move(choice));
  }
  return shared;
}

// The choice that most cases fit, a named one if possible. Any floor of it has one size.
RecipeChoice commonest(const std::vector<Choices>& cases) {
  std::map<std::string, size_t> places;
  std::vector<std::vector<const RecipeChoice*>> alike;
  for (const Choices& choices : cases) {
    for (const RecipeChoice& choice : choices) {
      const auto [place, is_new] = places.try_emplace(identity_of(choice), alike.size());
      if (is_new) alike.emplace_back();
      alike[place->second].push_back(&choice);
    }
  }
  RecipeChoice best;
  std::pair<int64_t, bool> best_rank{0, false};
  for (const auto& same : alike) {
    std::map<float, const RecipeChoice*> by_floor;
    for (const RecipeChoice* choice : same) by_floor.try_emplace(choice->least_floor, choice);
    for (const auto& [floor, choice] : by_floor) {
      const auto allows = [size = floor](const RecipeChoice* other) {
        return other->least_floor <= size && size <= other->most_floor;
      };
      const std::pair<int64_t, bool> rank{std::ranges::count_if(same, allows), is_named(*choice)};
      if (rank <= best_rank) continue;
      best = *choice;
      best_rank = rank;
    }
  }
  if (best.most_floor > 0) best.most_floor = std::max(best.least_floor, 0x1p-149F);
  return best;
}

// The cases that fit the commonest choice, and what they share.
struct Majority {
  Choices shared;
  int64_t cases = 0;
  std::vector<size_t> others;

  explicit Majority(std::span<const Verdict> verdicts) {
    std::vector<Choices> all;
    for (const Verdict& verdict : verdicts) all.push_back(choices_of(verdict));
    const Choices best{commonest(all)};
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].empty()) continue;
      if (shared_by(best, all[i]).empty()) {
        others.push_back(i);
      } else {
        shared = cases++ == 0 ? all[i] : shared_by(shared, all[i]);
      }
    }
  }
};

// `whose` ends in a verb: it says who follows `shared`.
void fail_for_another_choice(Verdict& verdict, const Choices& shared, const std::string& whose) {
  const Choices own = choices_of(verdict);
  const auto order = [](const RecipeChoice& choice) {
    return std::pair(!is_named(choice), is_named(choice) ? choice.recipe : "");
  };
  const RecipeChoice& usual = *std::ranges::min_element(shared, {}, order);
  const bool is_quantizer = !verdict.choices.empty();
  add_failure(verdict, fmt::format("no one {} fits every case: {} {}, and this one does not",
                                   is_quantizer ? "recipe" : "p_scale", whose, label_of(usual)));
  std::set<std::string> identities;
  for (const RecipeChoice& choice : own) identities.insert(identity_of(choice));
  const auto fits_but_for_floor = [&](const RecipeChoice& choice) {
    return identities.contains(identity_of(choice));
  };
  if (std::ranges::any_of(shared, fits_but_for_floor)) {
    add_fault(verdict, FaultKind::floor_wrong, "it has another floor than they have");
  } else if (std::ranges::count(own, usual.roundings, &RecipeChoice::roundings) == 0) {
    add_fault(verdict, FaultKind::skip_intermediate_round, "it has " + own.front().roundings);
  }
  if (verdict.repeat.empty()) return;
  if (!is_quantizer) {
    if (usual.recipe.find(' ') == std::string::npos) verdict.repeat += " --set " + usual.recipe;
    return;
  }
  for (const auto& [key, value] : keys_of(usual)) {
    verdict.repeat += fmt::format(" --set {}={}", key, value);
  }
}

// For a case that passed. A quantizer's `recipes` already hold the plain names that it fits.
void name_shared(Verdict& verdict, const Choices& shared) {
  const RecipeChoice& first = shared.front();
  if (first.all_floored) {
    verdict.status = Status::skipped;
    verdict.notes = {fmt::format(
        "every scale is the same, and so may be a floor or a fault; if it is a floor, declare {}",
        first.floor)};
    return;
  }
  for (const RecipeChoice& choice : shared) {
    const bool is_worth_naming = is_named(choice) ? !choice.roundings.empty() : &choice == &first;
    if (is_worth_naming) verdict.recipes.push_back(label_of(choice));
  }
}

}  // namespace

std::string label_of(const RecipeChoice& choice) {
  if (is_named(choice) && choice.roundings.empty()) return choice.recipe;
  std::vector<std::string> words{choice.roundings, choice.floor, choice.fitted};
  std::erase(words, "");
  if (!choice.recipe.empty()) {
    words.push_back(is_named(choice)
                        ? "recipe=" + choice.recipe
                        : fmt::format("(finite input is otherwise as in {})", choice.recipe));
  }
  return fmt::to_string(fmt::join(words, " "));
}

Keys keys_of(const RecipeChoice& choice) {
  Keys keys;
  if (!choice.recipe.empty()) keys["recipe"] = choice.recipe;
  std::istringstream words(choice.roundings + ' ' + choice.floor + ' ' + choice.fitted);
  for (std::string word; words >> word;) {
    const size_t equals = word.find('=');
    keys[word.substr(0, equals)] = word.substr(equals + 1);
  }
  return keys;
}

void hold_to_one_recipe(std::span<Verdict> cases) {
  const Majority most(cases);
  for (const size_t other : most.others) {
    fail_for_another_choice(cases[other], most.shared, fmt::format("{} others follow", most.cases));
  }
  for (Verdict& verdict : cases) {
    if (verdict.status == Status::pass && !verdict.choices.empty())
      name_shared(verdict, most.shared);
    verdict.choices = std::vector<RecipeChoice>();
  }
}

void hold_calls_to_one_recipe(Verdict& verdict, const Verdict& other) {
  if (verdict.status != Status::pass || verdict.choices.empty() || other.choices.empty()) return;
  Choices shared = shared_by(verdict.choices, other.choices);
  if (shared.empty()) {
    return fail_for_another_choice(verdict, other.choices, "another call on these inputs follows");
  }
  verdict.choices = std::move(shared);
  std::erase_if(verdict.recipes,
                [&](const auto& name) { return std::ranges::count(other.recipes, name) == 0; });
}

RecipeSoFar::RecipeSoFar(std::span<const Verdict> first) {
  const Majority most(first);
  shared_ = most.shared;
  cases_ = most.cases;
}

bool RecipeSoFar::concerns(const Verdict& verdict) { return !choices_of(verdict).empty(); }

void RecipeSoFar::hold(Verdict& verdict) {
  const Choices own = choices_of(verdict);
  if (own.empty()) return;
  const Choices shared = cases_ == 0 ? own : shared_by(shared_, own);
  if (shared.empty()) {
    return fail_for_another_choice(verdict, shared_, fmt::format("{} others follow", cases_));
  }
  shared_ = shared;
  ++cases_;
  if (!verdict.choices.empty()) verdict.choices = shared;
}

}  // namespace fp8check
