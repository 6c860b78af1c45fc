#include "bindings.h"
#include "checkpoint/incoming.h"
#include "core/check.h"
#include "core/devices.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace expertly::python {
namespace {

// The dtype comes by name, because not every DLPack producer knows the narrow floats.
Tensor view(const nb::ndarray<nb::ro>& array, std::string_view dtype) {
  const int type = array.device_type();
  EX_CHECK(type == nb::device::cpu::value || type == nb::device::cuda::value ||
               type == nb::device::cuda_host::value,
           "a tensor is on a device of DLPack type {}; only the CPU and CUDA are supported", type);
  return {const_cast<void*>(array.data()),
          dtype_named(dtype),
          Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
          {type == nb::device::cuda::value ? array.device_id() : -1},
          Shape(array.stride_ptr(), array.stride_ptr() + array.ndim())};
}

void copy(const Tensor& to, const Tensor& from) {
  EX_CHECK(to.shape == from.shape && to.dtype == from.dtype && to.contiguous() && from.contiguous(),
           "a copy needs contiguous tensors of one shape and dtype");
  const Runtime& runtime = Runtime::of(to.device.is_gpu() ? to.device : from.device);
  const Handle entered = runtime.enter();
  runtime.copy(to.data, from.data, to.size() * size_of(to.dtype), nullptr);
  runtime.synchronize(nullptr);
}

std::string resolve_device(std::string_view device) {
  if (const std::string reason = device == "auto" ? why_gpu_is_passed_over() : ""; !reason.empty()) {
    const std::string message = fmt::format("running on the CPU, because the GPU cannot be used: {}", reason);
    if (PyErr_WarnEx(PyExc_RuntimeWarning, message.c_str(), 1) < 0) throw nb::python_error();
  }
  return Device::parse(device).name();
}

}  // namespace

void bind_tensors(nb::module_& module) {
  // A view: Python keeps the memory alive.
  nb::class_<Tensor>(module, "Tensor")
      .def_prop_ro("address", [](const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data); })
      .def_prop_ro("dtype", [](const Tensor& tensor) { return name_of(tensor.dtype); })
      .def_prop_ro("itemsize", [](const Tensor& tensor) { return size_of(tensor.dtype); })
      .def_prop_ro("device", [](const Tensor& tensor) { return tensor.device.name(); })
      .def_ro("shape", &Tensor::shape)
      .def_rw("strides", &Tensor::strides)
      .def_static("view", &view, nb::arg("array").noconvert(), nb::arg("dtype"))
      .def_static("at", [](uintptr_t address, std::string_view dtype, Shape shape, std::string_view device) {
        return Tensor{reinterpret_cast<void*>(address), dtype_named(dtype), std::move(shape),
                      Device::parse(device)};
      });
  module.def("copy", &copy, WithoutGil());

  nb::class_<Memory>(module, "Memory")
      .def("__init__", [](Memory* self, std::string_view device,
                          size_t bytes) { new (self) Memory(Device::parse(device), bytes); })
      .def_prop_ro("address", [](const Memory& memory) { return reinterpret_cast<uintptr_t>(memory.data()); })
      .def_prop_ro("size", &Memory::size);

  module.def("resolve_device", &resolve_device);
  module.def("thread_count", &thread_count);
  module.def("hardware",
             [](std::string_view device) { return Runtime::of(Device::parse(device)).hardware(); });
  module.def("free_memory",
             [](std::string_view device) { return Runtime::of(Device::parse(device)).memory().free; });

  nb::enum_<Format>(module, "Format")
      .value("bf16", Format::bf16)
      .value("fp8", Format::fp8)
      .value("fp8_ue8m0", Format::fp8_ue8m0)
      .value("fp8_channel", Format::fp8_channel)
      .value("fp8_tensor", Format::fp8_tensor)
      .value("nvfp4", Format::nvfp4)
      .value("mxfp4", Format::mxfp4)
      .value("int4", Format::int4);
  module.def("parse_format", &parse_format);

  nb::class_<NamedTensor>(module, "NamedTensor")
      .def(nb::init<std::string, Tensor>())
      .def_ro("name", &NamedTensor::name)
      .def_ro("tensor", &NamedTensor::tensor);
  nb::class_<Refit>(module, "Refit")
      .def(
          "load", [](Refit& refit, const std::vector<NamedTensor>& bucket) { refit.load(bucket); },
          WithoutGil())
      .def("commit", &Refit::commit, WithoutGil())
      .def("abandon", &Refit::abandon, WithoutGil());
}

}  // namespace expertly::python
