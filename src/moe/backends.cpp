#include "moe/backends.h"

#include "core/check.h"

namespace expertly {

const Backend& choose_backend(std::string_view name, Device device) {
  EX_CHECK(name == "auto" || name == "cpu" || name == "hopper",
           "unknown backend '{}': use auto, cpu or hopper", name);
  EX_CHECK(name == "auto" || (name == "cpu") != device.is_gpu(), "the {} backend cannot run on device {}",
           name, device.name());
  return device.is_gpu() ? hopper_backend() : cpu_backend();
}

Device choose_device(std::string_view device, std::string_view backend) {
  if (device != "auto" || (backend != "cpu" && backend != "hopper")) return Device::parse(device);
  try {
    return Device::parse(backend == "cpu" ? "cpu" : "cuda");
  } catch (const Error& error) {
    fail("the {} backend is not available: {}", backend, error.what());
  }
}

}  // namespace expertly
