#include "core/ipc.h"

#include "bindings.h"

namespace expertly::python {

void bind_ipc(nb::module_& module) {
  nb::class_<IpcMemory>(module, "IpcMemory")
      .def_static("create", [](std::string_view device,
                               size_t bytes) { return IpcMemory::create(Device::parse(device), bytes); })
      .def_static("open", &IpcMemory::open, WithoutGil())
      .def("close", [](IpcMemory& self) { self = {}; })
      .def_prop_ro("address",
                   [](const IpcMemory& self) { return reinterpret_cast<uintptr_t>(self.memory.get()); })
      .def_prop_ro("device", [](const IpcMemory& self) { return self.device.name(); })
      .def_ro("size", &IpcMemory::bytes)
      .def_ro("gpu", &IpcMemory::gpu)
      .def_ro("handle", &IpcMemory::handle);
}

}  // namespace expertly::python
