#include <chrono>

#include "bindings.h"
#include "core/memory.h"

namespace expertly::python {
namespace {

// The seconds that an all-gather and an all-to-all take, with `bytes` from each rank to each other.
std::pair<double, double> time_collective(Collective& collective, size_t bytes, int repeats) {
  const Runtime& runtime = Runtime::of(collective.device);
  const Handle entered = runtime.enter();
  const Memory from(collective.device, bytes * collective.size),
      to(collective.device, bytes * collective.size);
  const auto time = [&](auto call) {
    const auto run = [&](int count) {
      for (int i = 0; i < count; ++i) (collective.*call)(from.data(), to.data(), bytes, nullptr);
      runtime.synchronize(nullptr);
      return std::chrono::steady_clock::now();
    };
    const auto start = run(2);
    return std::chrono::duration<double>(run(repeats) - start).count() / repeats;
  };
  return {time(&Collective::all_gather), time(&Collective::all_to_all)};
}

}  // namespace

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
  module.def("time_collective", &time_collective, WithoutGil());
  module.def(
      "connect_nccl",
      [](const Rendezvous& rendezvous, std::string_view device) {
        return connect_nccl(rendezvous, Device::parse(device));
      },
      WithoutGil());
}

}  // namespace expertly::python
