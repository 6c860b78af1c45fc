#include "moe/backends.h"

#include "core/check.h"

namespace expertly {

const Backend& choose_backend(std::string_view name, Device device) {
  EX_CHECK(name == "auto" || name == "cpu" || name == "hopper" || name == "mega",
           "unknown backend '{}': use auto, cpu, hopper or mega", name);
  EX_CHECK(name == "auto" || (name == "cpu") != device.is_gpu(), "the {} backend cannot run on device {}",
           name, device.name());
  if (!device.is_gpu()) return cpu_backend();
  return name == "auto" ? fastest_gpu_backend() : name == "mega" ? mega_backend() : hopper_backend();
}

Device choose_device(std::string_view device, std::string_view backend) {
  if (device != "auto" || (backend != "cpu" && backend != "hopper" && backend != "mega"))
    return Device::parse(device);
  try {
    return Device::parse(backend == "cpu" ? "cpu" : "cuda");
  } catch (const Error& error) {
    fail("the {} backend is not available: {}", backend, error.what());
  }
}

}  // namespace expertly
