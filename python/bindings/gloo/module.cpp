// A module of its own, so that expertly._core loads where Gloo is not installed.
#include "../bindings.h"

NB_MODULE(_gloo, module) {
  expertly::python::nb::module_::import_("expertly._core");  // for its types, and its errors
  module.def("connect", &expertly::connect_gloo, expertly::python::WithoutGil());
}
