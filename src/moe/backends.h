#pragma once

#include "ops/backend.h"

namespace expertly {

// "auto" takes the device's fastest. One that is asked for by name never falls back.
const Backend& choose_backend(std::string_view name, Device device);

// With "auto", a named backend implies its device.
Device choose_device(std::string_view device, std::string_view backend);

}  // namespace expertly
