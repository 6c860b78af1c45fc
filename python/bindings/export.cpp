#include "model/export.h"

#include "bindings.h"
#include "engine/describe.h"

namespace expertly::python {
namespace {

using Converted = Exporter::Converted;
using Matrix = Exporter::Matrix;
using Stored = Exporter::Stored;

// A property keeps its owner alive, so this needs no copy.
nb::ndarray<nb::numpy, const uint8_t> view(const std::vector<uint8_t>& bytes) {
  return {bytes.data(), {bytes.size()}};
}

}  // namespace

void bind_export(nb::module_& module) {
  module.def("check_options", &check_options, nb::arg("config"), nb::arg("options"));
  module.def("needed_tensors", &needed_tensors, WithoutGil());
  nb::class_<Matrix>(module, "StoredMatrix")
      .def_ro("slot", &Matrix::slot)
      .def_ro("module", &Matrix::module)
      .def_ro("rows", &Matrix::rows)
      .def_ro("cols", &Matrix::cols)
      .def_ro("quantizable", &Matrix::quantizable)
      .def_prop_ro("format", [](const Matrix& m) { return name_of(m.format); })
      .def_prop_ro("bias", [](const Matrix& m) { return m.bias ? name_of(*m.bias) : ""; });
  nb::class_<Stored>(module, "StoredTensor")
      .def_ro("slot", &Stored::slot)
      .def_prop_ro("name", [](const Stored& s) { return s.tensor->name; })
      .def_prop_ro("dtype", [](const Stored& s) { return name_of(s.tensor->tensor.dtype); })
      .def_prop_ro("shape", [](const Stored& s) { return s.tensor->tensor.shape; })
      .def_prop_ro("file", [](const Stored& s) { return std::filesystem::path(s.tensor->file->name()); })
      .def_prop_ro("offset", [](const Stored& s) { return s.tensor->offset; });
  nb::class_<Converted>(module, "ConvertedMatrix")
      .def_ro("error", &Converted::error)
      .def_ro("norm", &Converted::norm)
      .def_prop_ro("codes", [](const Converted& c) { return view(c.packed.codes); })
      .def_prop_ro("scales", [](const Converted& c) { return view(c.packed.scales); })
      .def_prop_ro("global_scale", [](const Converted& c) { return c.packed.global_scale; })
      .def_prop_ro("bias", [](const Converted& c) { return view(c.bias); });
  nb::class_<Exporter>(module, "Exporter")
      .def(nb::init<const std::filesystem::path&>(), WithoutGil())
      .def_prop_ro("matrices", &Exporter::matrices)
      .def_prop_ro("stored", &Exporter::stored)
      .def("peak", &Exporter::peak, WithoutGil())
      .def("convert", &Exporter::convert, nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
}

}  // namespace expertly::python
