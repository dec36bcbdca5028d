// RapidCheck behind plain functions, which keeps its headers out of the tests.
#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>

namespace fp8check::testing {

// Runs `property` on `cases` draws, and fails the current test with a shrunk counter-example. A
// property returns what is wrong, or nothing. $FP8CHECK_TEST_SEED replaces the fixed seed.
void for_all(int cases, const std::function<std::string()>& property);

// Inside a property: a value in [low, high], which shrinks toward `low`.
int64_t draw(int64_t low, int64_t high);

inline bool draw_flag() { return draw(0, 1) == 1; }
inline uint64_t draw_seed() { return draw(0, INT32_MAX); }

// One of the choices, which shrinks toward the first.
template <class Choices>
auto draw_from(const Choices& choices) {
  return *(choices.begin() + draw(0, static_cast<int64_t>(choices.size()) - 1));
}
template <class T>
T draw_from(std::initializer_list<T> choices) {
  return draw_from<std::initializer_list<T>>(choices);
}

}  // namespace fp8check::testing
