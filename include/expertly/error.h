#pragma once

#include <stdexcept>

namespace expertly {

// Everything that a caller can cause. The message names the thing and its value.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace expertly
