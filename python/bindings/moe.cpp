#include "bindings.h"
#include "config/model_spec.h"
#include "moe/backends.h"

namespace expertly::python {
namespace {

void bind_options(nb::module_& module) {
  nb::enum_<Routing::Scoring>(module, "Scoring")
      .value("softmax", Routing::Scoring::softmax)
      .value("sigmoid", Routing::Scoring::sigmoid)
      .value("sqrt_softplus", Routing::Scoring::sqrt_softplus)
      .value("sparse_mixer", Routing::Scoring::sparse_mixer);
  nb::enum_<Routing::GroupScore>(module, "GroupScore")
      .value("max", Routing::GroupScore::max)
      .value("top2_sum", Routing::GroupScore::top2_sum);
  nb::class_<Routing>(module, "Routing")
      .def(nb::init<>())
      .def("__repr__", list_properties)
      .def_rw("top_k", &Routing::top_k)
      .def_rw("scoring", &Routing::scoring)
      .def_rw("normalize", &Routing::normalize)
      .def_rw("scale", &Routing::scale)
      .def_rw("groups", &Routing::groups)
      .def_rw("top_groups", &Routing::top_groups)
      .def_rw("group_score", &Routing::group_score)
      .def_rw("logit_bias", &Routing::logit_bias)
      .def_rw("soft_cap", &Routing::soft_cap)
      .def_rw("weight_on_input", &Routing::weight_on_input)
      .def_rw("jitter", &Routing::jitter);

  using Kind = Activation::Kind;
  nb::enum_<Kind>(module, "ActivationKind")
      .value("identity", Kind::identity)
      .value("swiglu", Kind::swiglu)
      .value("geglu", Kind::geglu)
      .value("geglu_tanh", Kind::geglu_tanh)
      .value("relu2", Kind::relu2)
      .value("situ", Kind::situ);
  nb::class_<Activation>(module, "Activation")
      .def(nb::init<>())
      .def("__repr__", list_properties)
      .def_rw("kind", &Activation::kind)
      .def_rw("limit", &Activation::limit)
      .def_rw("alpha", &Activation::alpha)
      .def_rw("up_offset", &Activation::up_offset)
      .def_rw("beta", &Activation::beta)
      .def_rw("linear_beta", &Activation::linear_beta)
      .def("validate", &Activation::validate);

  nb::class_<MoeSpec>(module, "MoeSpec")
      .def(nb::init<>())
      .def("__repr__", list_properties)
      .def_rw("num_experts", &MoeSpec::num_experts)
      .def_rw("hidden_size", &MoeSpec::hidden_size)
      .def_rw("intermediate_size", &MoeSpec::intermediate_size)
      .def_rw("routing", &MoeSpec::routing)
      .def_rw("activation", &MoeSpec::activation)
      .def_rw("expert_bias", &MoeSpec::expert_bias)
      .def_rw("has_router", &MoeSpec::has_router)
      .def_rw("shared_size", &MoeSpec::shared_size)
      .def_rw("shared_gate", &MoeSpec::shared_gate)
      .def_rw("shared_bf16", &MoeSpec::shared_bf16)
      .def_rw("latent_size", &MoeSpec::latent_size)
      .def_rw("latent_norm_eps", &MoeSpec::latent_norm_eps)
      .def_rw("fused_transposed", &MoeSpec::fused_transposed)
      .def_rw("fused_interleaved", &MoeSpec::fused_interleaved);
  nb::class_<MoeOptions>(module, "MoeOptions")
      .def(nb::init<>())
      .def_rw("weight_format", &MoeOptions::weight_format, nb::arg().none())
      .def_rw("backend", &MoeOptions::backend)
      .def_rw("device", &MoeOptions::device)
      .def_rw("fp8_activations", &MoeOptions::fp8_activations)
      .def_rw("own_tokens", &MoeOptions::own_tokens)
      .def_rw("collective", &MoeOptions::collective, nb::arg().none());
}

}  // namespace

void bind_moe(nb::module_& module) {
  using View = const Tensor&;
  bind_options(module);
  nb::class_<Workspace>(module, "Workspace")
      .def("__init__", [](Workspace* self, uintptr_t address, size_t bytes, uintptr_t stream) {
        new (self) Workspace{reinterpret_cast<void*>(address), bytes, reinterpret_cast<Stream>(stream)};
      });

  nb::class_<Moe>(module, "Moe")
      .def_prop_ro("spec", &Moe::spec)
      .def_prop_ro("device", [](const Moe& moe) { return moe.device().name(); })
      .def_prop_ro("backend", &Moe::backend)
      .def_prop_ro("weight_bytes", &Moe::weight_bytes)
      .def_prop_ro("experts_by_token", &Moe::experts_by_token)
      .def_prop_ro("warnings", &Moe::warnings)
      .def_prop_ro("failure", &Moe::failure)
      .def_prop_ro("weight_version", &Moe::weight_version)
      .def(
          "load_weights",
          [](Moe& moe, const std::vector<NamedTensor>& tensors, bool partial) {
            moe.load_weights(tensors, partial);
          },
          WithoutGil())
      .def("refit", &Moe::refit, WithoutGil())
      .def("checksums", &Moe::checksums, WithoutGil())
      .def("scratch_bytes", &Moe::scratch_bytes)
      .def("forward", nb::overload_cast<View, View, Workspace>(&Moe::forward, nb::const_), WithoutGil())
      .def("forward", nb::overload_cast<View, View, View, View, Workspace>(&Moe::forward, nb::const_),
           WithoutGil())
      .def("route", &Moe::route, WithoutGil())
      .def("weigh", &Moe::weigh, WithoutGil())
      .def("experts", &Moe::experts, WithoutGil());
  module.def("create_moe", &create_moe, WithoutGil());
  module.def("choose_device", [](std::string_view device, std::string_view backend) {
    const Device chosen = choose_device(device, backend);
    choose_backend(backend, chosen);  // throws unless it runs there
    return chosen.name();
  });
  module.def("layers_with_experts", [](const std::filesystem::path& config) {
    std::vector<bool> found;
    for (const LayerSpec& layer : read_model_spec(config, Scope::moe_blocks).layers)
      found.push_back(layer.has_experts);
    return found;
  });
  module.def("load_moe", &load_moe, WithoutGil());

  nb::class_<BorrowedExperts>(module, "BorrowedExperts")
      .def(nb::init<Tensor, Tensor, Activation, std::optional<Tensor>, std::optional<Tensor>>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none())
      .def("scratch_bytes", &BorrowedExperts::scratch_bytes)
      .def("run", &BorrowedExperts::run, WithoutGil());
}

}  // namespace expertly::python
