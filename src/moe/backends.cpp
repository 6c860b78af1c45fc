#include "moe/backends.h"

#include "core/check.h"
#include "ops/backend.h"

namespace expertly {
namespace {

bool names_a_backend(std::string_view name) {
  return name == "cpu" || name == "cuda" || name == "hopper" || name == "mega" || name == "hopper+mega";
}

}  // namespace

const Backend& choose_backend(std::string_view name, Device device) {
  EX_CHECK(name == "auto" || names_a_backend(name),
           "unknown backend '{}': use auto, cpu, cuda, hopper or mega", name);
  EX_CHECK(name == "auto" || (name == "cpu") != device.is_gpu(), "the {} backend cannot run on device {}",
           name, device.name());
  if (!device.is_gpu()) return cpu_backend();
  if (name == "cuda" || (name == "auto" && !is_hopper(device))) return cuda_backend();
  EX_CHECK(is_hopper(device), "the {} backend needs a Hopper GPU, and {} is not one: use cuda", name,
           device.name());
  return name == "hopper" ? hopper_backend() : name == "mega" ? mega_backend() : fastest_gpu_backend();
}

Device choose_device(std::string_view device, std::string_view backend) {
  if (device != "auto" || !names_a_backend(backend)) return Device::parse(device);
  try {
    return Device::parse(backend == "cpu" ? "cpu" : "cuda");
  } catch (const Error& error) {
    fail("the {} backend is not available: {}", backend, error.what());
  }
}

}  // namespace expertly
