#include "expertly/moe.h"

#include <algorithm>

#include "checkpoint/names.h"
#include "core/check.h"
#include "moe/backends.h"
#include "moe/call.h"
#include "weights/store.h"
#include "weights/warnings.h"

namespace expertly {
namespace {

constexpr std::string_view kHashTable = "gate.tid2eid";

// A block's tensors, under names relative to it.
std::vector<Incoming> read_block(const std::filesystem::path& folder, int layer) {
  const std::string block = fmt::format("model.layers.{}.mlp", layer);
  const auto in_block = [&](const std::string& name) {
    return canonical_module(name).starts_with(block + ".");
  };
  std::vector<Incoming> tensors;
  for (Incoming& tensor : read_checkpoint(folder, in_block)) {
    if (!in_block(tensor.name)) continue;
    size_t dot = tensor.name.find('.');
    while (dot != std::string::npos && canonical_module(tensor.name.substr(0, dot)) != block)
      dot = tensor.name.find('.', dot + 1);
    // Granite's files have the shared expert beside the block, so only its canonical name lies inside.
    tensor.name = dot == std::string::npos ? canonical_module(tensor.name).substr(block.size() + 1)
                                           : tensor.name.substr(dot + 1);
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

// The size of the vocabulary, which a block's config does not give.
int hash_table_rows(std::span<const Incoming> tensors, const MoeSpec& spec) {
  const auto found = std::ranges::find(tensors, kHashTable, &Incoming::name);
  EX_CHECK(found != tensors.end(), "missing tensors: {}", kHashTable);
  const Shape& shape = found->tensor.shape;
  EX_CHECK(shape.size() == 2 && shape[0] > 0 && shape[0] <= Json::kMaxCount && shape[1] == spec.routing.top_k,
           "tensor {} has shape {}, and must be [vocabulary, {}]", kHashTable, shape, spec.routing.top_k);
  return static_cast<int>(shape[0]);
}

// Only mega serves ranks with tokens of their own.
std::string backend_wanted(const MoeOptions& options, Device device) {
  const bool needs_mega =
      options.own_tokens > 0 && options.collective && device.is_gpu() && is_hopper(device);
  return options.backend == "auto" && needs_mega ? "mega" : options.backend;
}

}  // namespace

struct Moe::State {
  Device device;
  const Backend& backend;
  Ranks ranks;
  bool own_tokens;
  std::unique_ptr<MoeBlock> block;
  std::shared_ptr<WeightStore> store;
  int hashed_tokens = 0;             // the rows of a hash layer's table
  const void* hash_table = nullptr;  // on the device
  std::vector<int> hash_table_copy;  // on the host, as of that version of the weights
  int64_t copied_version = -1;
  std::vector<std::string> warnings;

  explicit State(const MoeOptions& options)
      : device(choose_device(options.device, options.backend)),
        backend(choose_backend(backend_wanted(options, device), device)),
        ranks(options.collective, device, backend),
        own_tokens(options.own_tokens > 0 && ranks.size() > 1) {}

  void lay_out(MoeSpec spec, const MoeNames& names, const FormatChooser& formats, const MoeOptions& options) {
    spec.fp8_activations |= options.fp8_activations;
    const auto build = [&](Layout& layout) {
      block = std::make_unique<MoeBlock>(layout, "", spec, names);
      if (hashed_tokens > 0) {
        const std::string name(kHashTable);
        hash_table = layout.vector(name, hashed_tokens * spec.routing.top_k, Slot::Kind::optional);
        layout.table().hold_ids(name, spec.routing.top_k, spec.num_experts);
      }
      if (!spec.has_router)
        layout.table().skip([](std::string_view module) { return module == "gate" || module == kHashTable; });
    };
    MoeBlock::connect(ranks, backend, spec, options.own_tokens);
    ranks.all_or_none([&] { store = std::make_shared<WeightStore>(device, backend, formats, build, ranks); });
  }

  Call call(const Tensor& x) const {
    store->require_ready();
    return {backend, device, x, block->spec().hidden_size, own_tokens};
  }

  const std::vector<int>& experts_by_token() {
    if (hashed_tokens == 0 || copied_version == store->version()) return hash_table_copy;
    store->require_ready();
    const Runtime& runtime = Runtime::of(device);
    const Handle entered = runtime.enter();
    hash_table_copy.resize(size_t{1} * hashed_tokens * block->spec().routing.top_k);
    runtime.copy(hash_table_copy.data(), hash_table, hash_table_copy.size() * sizeof(int), nullptr);
    runtime.synchronize(nullptr);
    copied_version = store->version();
    return hash_table_copy;
  }

  void require_own_choice() const {
    EX_CHECK(hashed_tokens == 0,
             "this is a hash layer, whose experts depend on the token: pass ids from experts_by_token");
  }

  void route(const Tensor& x, const Tensor& ids, const Tensor& weights, Workspace workspace,
             bool ids_given) const {
    const Call checked = call(x);
    const Choices choices = checked.choices(ids, weights, block->spec().routing.top_k);
    checked.run(nullptr, workspace, scratch_bytes(checked.tokens()),
                [&](Program& program, const bf16* in, bf16*) {
                  block->route(program, checked.tokens(), in, choices, ids_given);
                });
  }

  size_t scratch_bytes(int64_t max_tokens) const {
    const int tokens = Call::checked_tokens(max_tokens, block->spec().routing.top_k);
    return Call::scratch_bytes(tokens, block->spec().hidden_size) + block->scratch_bytes(tokens);
  }
};

const MoeSpec& Moe::spec() const { return state_->block->spec(); }
Device Moe::device() const { return state_->device; }
std::string_view Moe::backend() const { return state_->backend.name(); }
size_t Moe::weight_bytes() const { return state_->store->bytes(); }
const std::vector<int>& Moe::experts_by_token() const { return state_->experts_by_token(); }
const std::vector<std::string>& Moe::warnings() const { return state_->warnings; }
std::string Moe::failure() const { return state_->ranks.failure(); }
int64_t Moe::weight_version() const { return state_->store->version(); }
std::map<std::string, uint64_t> Moe::checksums() const { return state_->store->checksums(); }
Refit Moe::refit(bool partial) { return {state_->store, partial}; }

void Moe::load_weights(std::span<const NamedTensor> tensors, bool allow_partial_loading) {
  state_->store->replace(as_incoming(tensors), allow_partial_loading);
}

size_t Moe::scratch_bytes(int64_t max_tokens) const { return state_->scratch_bytes(max_tokens); }

void Moe::forward(const Tensor& x, const Tensor& y, Workspace workspace) const {
  state_->require_own_choice();
  const Call call = state_->call(x);
  call.run(&y, workspace, scratch_bytes(call.tokens()), [&](Program& program, const bf16* in, bf16* out) {
    state_->block->forward(program, call.tokens(), in, out);
  });
}

void Moe::forward(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
                  Workspace workspace) const {
  const Call call = state_->call(x);
  const Choices choices = call.choices(ids, weights, spec().routing.top_k);
  call.run(&y, workspace, scratch_bytes(call.tokens()), [&](Program& program, const bf16* in, bf16* out) {
    state_->block->forward(program, call.tokens(), in, choices, out);
  });
}

void Moe::route(const Tensor& x, const Tensor& ids, const Tensor& weights, Workspace workspace) const {
  state_->require_own_choice();
  state_->route(x, ids, weights, workspace, false);
}

void Moe::weigh(const Tensor& x, const Tensor& ids, const Tensor& weights, Workspace workspace) const {
  state_->route(x, ids, weights, workspace, true);
}

void Moe::experts(const Tensor& x, const Tensor& ids, const Tensor& weights, const Tensor& y,
                  Workspace workspace) const {
  const Call call = state_->call(x);
  const Choices choices = call.choices(ids, weights, spec().routing.top_k);
  call.run(&y, workspace, scratch_bytes(call.tokens()), [&](Program& program, const bf16* in, bf16* out) {
    state_->block->experts(program, call.tokens(), in, choices, out);
  });
}

Moe create_moe(const MoeSpec& spec, const MoeOptions& options) {
  const MoeNames names;
  Quantization declared{options.weight_format.value_or(Format::bf16), {}, {}};
  if (spec.shared_bf16) declared.excluded.push_back(names.shared);
  auto state = std::make_shared<Moe::State>(options);
  state->lay_out(spec, names, FormatChooser(declared, options.weight_format), options);
  return Moe(std::move(state));
}

Moe load_moe(const std::filesystem::path& folder, int layer, const MoeOptions& options) {
  auto state = std::make_shared<Moe::State>(options);
  ModelSpec model;
  std::vector<Incoming> tensors;
  state->ranks.all_or_none([&] {
    model = read_model_spec(folder, Scope::moe_blocks);
    EX_CHECK(layer >= 0 && layer < std::ssize(model.layers), "there is no layer {}: the model has {}", layer,
             model.layers.size());
    EX_CHECK(model.layers[layer].has_experts, "layer {} is dense: it has no MoE block", layer);
    EX_CHECK(!model.layers[layer].beside_mlp,
             "load_moe cannot read family '{}', whose router and experts take different inputs",
             model.family);
    tensors = read_block(folder, layer);
  });
  const Quantization declared{model.quantization.format, {}, {}};
  try {
    const bool hashed = model.layers[layer].hashed;
    if (hashed) state->ranks.all_or_none([&] { state->hashed_tokens = hash_table_rows(tensors, model.moe); });
    state->lay_out(model.moe, model.names, FormatChooser(declared, options.weight_format, tensors), options);
    state->store->replace(tensors, false);
    if (!hashed) state->warnings = router_warnings(model, state->store->table(), tensors);
    return Moe(std::move(state));
  } catch (const DeviceError&) {
    throw;
  } catch (const Error& error) {
    fail("in model.layers.{}.{}: {}", layer, model.names.block, error.what());
  }
}

}  // namespace expertly
