#include <nanobind/stl/set.h>

#include "bindings.h"
#include "checkpoint/incoming.h"
#include "core/check.h"
#include "core/devices.h"
#include "core/memory.h"
#include "core/parallel.h"

namespace expertly::python {
namespace {

Device device_of(nb::dlpack::device device) {
  const int type = device.device_type;
  EX_CHECK(type == nb::device::cpu::value || type == nb::device::cuda::value ||
               type == nb::device::cuda_host::value,
           "a tensor is on a device of DLPack type {}; only the CPU and CUDA are supported", type);
  return {type == nb::device::cuda::value ? device.device_id : -1};
}

// The dtype comes by name, because not every DLPack producer knows the narrow floats.
Tensor view(const nb::ndarray<nb::ro>& array, std::string_view dtype) {
  return {const_cast<void*>(array.data()), dtype_named(dtype),
          Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
          device_of({array.device_type(), array.device_id()}),
          Shape(array.stride_ptr(), array.stride_ptr() + array.ndim())};
}

std::optional<DType> wide_float(nb::dlpack::dtype dtype) {
  if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16, 1})
    return DType::bf16;
  if (dtype == nb::dlpack::dtype{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1})
    return DType::f16;
  return dtype == nb::dtype<float>() ? std::optional(DType::f32) : std::nullopt;
}

// The start of DLPack's table of C functions, DLPackExchangeAPI, as it is in every version 1.x.
struct ExchangeApi {
  uint32_t major_version, minor_version;
  const void* older_table;
  const void* managed_tensor_functions[3];
  int (*view)(void* object, nb::dlpack::dltensor* out);  // may be null; fails with a Python exception
};

// A refit sends tens of thousands of tensors, and viewing one from Python takes longer than quantising it on
// a GPU.
class Torch {
 public:
  explicit Torch(nb::handle torch)
      : tensor_(torch.attr("Tensor")),
        parameter_(torch.attr("nn").attr("Parameter")),
        to_dlpack_(torch.attr("utils").attr("dlpack").attr("to_dlpack")) {
    constexpr const char* kName = "dlpack_exchange_api";
    const nb::object capsule = nb::getattr(tensor_, "__dlpack_c_exchange_api__", nb::none());
    if (!PyCapsule_IsValid(capsule.ptr(), kName)) return;
    const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), kName));
    if (api->major_version == 1) api_ = *api;
  }

  // Only of an ordinary tensor of floats that lies wholly inside its storage.
  std::optional<Tensor> view(nb::handle object) const {
    if (!object.type().is(tensor_) && !object.type().is(parameter_)) return {};
    try {
      const nb::object storage = object.attr(untyped_storage_)();
      const auto start = nb::cast<uintptr_t>(storage.attr(data_ptr_)());
      const uintptr_t end = start + nb::cast<size_t>(storage.attr(nbytes_)());
      if (start == 0 || nb::cast<bool>(object.attr(is_neg_)())) return {};
      nb::dlpack::dltensor array;
      const nb::object owner = describe(object, array);
      const std::optional<DType> dtype = wide_float(array.dtype);
      if (!dtype) return {};
      int64_t reach = 1;
      for (int axis = 0; axis < array.ndim; ++axis) reach += (array.shape[axis] - 1) * array.strides[axis];
      std::byte* data = static_cast<std::byte*>(array.data) + array.byte_offset;
      if (reinterpret_cast<uintptr_t>(data) + reach * size_of(*dtype) > end) return {};
      return Tensor{data, *dtype, Shape(array.shape, array.shape + array.ndim), device_of(array.device),
                    Shape(array.strides, array.strides + array.ndim)};
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      return {};
    }
  }

 private:
  // Fills `array`, and returns what must outlive it. Older versions of PyTorch give only a capsule.
  nb::object describe(nb::handle object, nb::dlpack::dltensor& array) const {
    if (api_.view) {
      if (api_.view(object.ptr(), &array) != 0) throw nb::python_error();
      return {};
    }
    const nb::object capsule = to_dlpack_(object);
    array = *static_cast<const nb::dlpack::dltensor*>(nb::borrow<nb::capsule>(capsule).data("dltensor"));
    return capsule;
  }

  static nb::object interned(const char* name) { return nb::steal(PyUnicode_InternFromString(name)); }

  ExchangeApi api_{};
  nb::object tensor_, parameter_, to_dlpack_;
  nb::object untyped_storage_ = interned("untyped_storage"), data_ptr_ = interned("data_ptr"),
             nbytes_ = interned("nbytes"), is_neg_ = interned("is_neg");
};

// The views, and the GPUs that they lie on. view(name, array) gives, or refuses, all that is out of the
// ordinary.
auto named_views(const nb::list& pairs, const nb::callable& view) {
  const nb::object module = nb::module_::import_("sys").attr("modules").attr("get")("torch");
  const std::optional<Torch> torch = module.is_none() ? std::nullopt : std::optional(Torch(module));
  std::pair<std::vector<NamedTensor>, std::set<int>> result;
  result.first.reserve(pairs.size());
  for (const nb::handle pair : pairs) {
    const nb::object key = pair[0], array = pair[1];
    const nb::str name{nb::handle(key)};
    std::optional<Tensor> tensor = torch ? torch->view(array) : std::nullopt;
    if (!tensor) tensor = nb::cast<Tensor>(view(name, array));
    if (tensor->device.is_gpu()) result.second.insert(tensor->device.gpu);
    result.first.push_back({nb::cast<std::string>(name), std::move(*tensor)});
  }
  return result;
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
  module.def("named_views", &named_views);
  nb::class_<Refit>(module, "Refit")
      .def(
          "load", [](Refit& refit, const std::vector<NamedTensor>& bucket) { refit.load(bucket); },
          WithoutGil())
      .def("commit", &Refit::commit, WithoutGil())
      .def("abandon", &Refit::abandon, WithoutGil());
}

}  // namespace expertly::python
