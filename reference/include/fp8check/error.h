#pragma once

#include <stdexcept>

namespace fp8check {

/// Bad input or usage. The message is one line that names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Something that a run needs is missing here: a GPU, a driver or a library.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fp8check
