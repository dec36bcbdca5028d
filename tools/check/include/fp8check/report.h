#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "fp8check/tensor.h"

namespace fp8check {

/// A skipped case is one that the subject does not support, or that all-zero output would pass.
enum class Status : uint8_t { pass, fail, not_run, skipped };

/// From the strongest to the weakest; see docs/verdicts.md.
enum class Method : uint8_t { exact, replay, bound };

enum class RanOn : uint8_t { external, device, emulated };

struct WrongElement {
  std::string tensor;
  Shape index;
  double got = 0;
  double expected = 0;
  double ulps = 0;   ///< From `expected`; infinite between a NaN and a number.
  double limit = 0;  ///< In ULPs, on the side where `got` lies.
};

struct Verdict {
  std::string name;
  std::string kernel;
  std::string arch;
  Status status = Status::not_run;
  std::optional<Method> method;
  RanOn ran_on = RanOn::external;
  double max_ulp = 0;    ///< From the expected bits, or for `bound` from the rounded exact value.
  std::string schedule;  ///< The one that reproduces the output, if any does.
  std::string unit;      ///< The matrix unit that the output shows, or "undetermined".
  std::string evidence;  ///< The grade of the model used: "measured", "published" or "assumed".
  std::vector<std::string> diagnosis;  ///< Kinds of fault, the likeliest first.
  std::vector<std::string> notes;      ///< Why it failed, was skipped or did not run.
  std::vector<WrongElement> worst;
  int64_t elements = 0;
  int64_t wrong = 0;
  int64_t multiply_adds = 0;
  std::string repeat;  ///< A command that repeats the case.
  std::vector<std::string>
      recipes;          ///< The quantizer recipes that fit finite inputs, if none was declared.
  std::string weights;  ///< The precision that attention's weights show, or "undetermined".
};

struct Report {
  std::string subject = "external";  ///< What was tested: "built-in", "cublaslt", ...
  std::string device;                ///< Where, if on a GPU.
  std::optional<uint64_t> seed;
  std::vector<Verdict> cases;

  /// A failure outranks a case not run, and a report that judged nothing is not run.
  [[nodiscard]] Status status() const;
  [[nodiscard]] std::string to_text() const;
  [[nodiscard]] std::string to_json() const;
};

}  // namespace fp8check
