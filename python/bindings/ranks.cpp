#include "bindings.h"

namespace expertly::python {

void bind_ranks(nb::module_& module) {
  nb::class_<Collective>(module, "Collective")
      .def_ro("rank", &Collective::rank)
      .def_ro("size", &Collective::size)
      .def_rw("peer_timeout", &Collective::peer_timeout)
      .def_prop_ro("device", [](const Collective& collective) { return collective.device.name(); });

  using Set = std::function<void(const std::string&, const nb::bytes&)>;
  using Get = std::function<nb::bytes(const std::string&)>;
  nb::class_<Rendezvous>(module, "Rendezvous")
      .def("__init__", [](Rendezvous* self, int rank, int size, const Set& set, const Get& get) {
        new (self) Rendezvous{rank, size,
                              [set](const std::string& key, const std::string& value) {
                                const nb::gil_scoped_acquire held;
                                set(key, nb::bytes(value.data(), value.size()));
                              },
                              [get](const std::string& key) {
                                const nb::gil_scoped_acquire held;
                                const nb::bytes value = get(key);
                                return std::string(value.c_str(), value.size());
                              }};
      });
  module.def(
      "connect_nccl",
      [](const Rendezvous& rendezvous, std::string_view device) {
        return connect_nccl(rendezvous, Device::parse(device));
      },
      WithoutGil());
}

}  // namespace expertly::python
