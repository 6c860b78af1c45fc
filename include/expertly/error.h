#pragma once

#include <stdexcept>

namespace expertly {

// Everything that Expertly throws. The message names the thing and its value.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A fault of a device, its driver or another rank, rather than of the call that met it.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace expertly
