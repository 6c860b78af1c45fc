#include "moe/block.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace expertly {
namespace {

constexpr int kMaxSize = 1 << 24;
constexpr int kRoundTokens = 8192;  // of all ranks, where they divide the same tokens among them

void validate(const MoeSpec& spec) {
  spec.routing.validate(spec.num_experts);
  spec.activation.validate();
  const auto require_size = [](const char* name, int size, int least) {
    EX_CHECK(size >= least && size <= kMaxSize, "{} is {}, and must be {} to {}", name, size, least,
             kMaxSize);
  };
  require_size("hidden_size", spec.hidden_size, 1);
  require_size("intermediate_size", spec.intermediate_size, 1);
  require_size("shared_size", spec.shared_size, 0);
  require_size("latent_size", spec.latent_size, 0);
  EX_CHECK(!spec.shared_gate || spec.shared_size > 0,
           "shared_gate needs a shared expert, and shared_size is 0");
  EX_CHECK(!spec.shared_gate || spec.has_router, "shared_gate needs a router, and has_router is false");
  EX_CHECK(spec.latent_norm_eps == 0 || (spec.latent_norm_eps > 0 && spec.latent_size > 0),
           "latent_norm_eps is {}; it must be positive, and needs a latent_size", spec.latent_norm_eps);
}

int experts_width(const MoeSpec& spec) { return spec.latent_size > 0 ? spec.latent_size : spec.hidden_size; }

std::vector<Module> expert_modules(const std::string& prefix, const MoeSpec& spec,
                                   const std::vector<std::string>& parts, int rows) {
  std::vector<Module> modules;
  for (int expert = 0; expert < spec.num_experts; ++expert) {
    for (const std::string& part : parts)
      modules.push_back({fmt::format("{}experts.{}.{}", prefix, expert, part), rows, spec.expert_bias});
  }
  return modules;
}

// The work for some of the op's tokens, which have their routing. It shares the op's working buffers.
MoeOp slice_of(MoeOp op, int64_t first, int tokens) {
  ExpertsOp& experts = op.experts;
  experts.tokens = tokens;
  experts.x += first * experts.up.cols;
  experts.ids += first * experts.top_k;
  experts.weights += first * experts.top_k;
  if (experts.shared_gate) experts.shared_gate += first;
  if (op.shared) {
    op.shared->tokens = tokens;
    op.shared->x = experts.x;
  }
  return op;
}

}  // namespace

struct MoeBlock::Buffers {
  Program::Scope scope;
  Choices choices;
  float* shared_gate;
  bf16* shared;
  bf16* latent;
  std::span<const int> group_tokens;

  Buffers(Program& program, const MoeSpec& spec, size_t tokens, std::span<const int> of_groups = {})
      : scope(program),
        choices{program.buffers().take<int>(tokens * spec.routing.top_k),
                program.buffers().take<float>(tokens * spec.routing.top_k)},
        shared_gate(spec.shared_gate ? program.buffers().take<float>(tokens) : nullptr),
        shared(spec.shared_size > 0 ? program.buffers().take<bf16>(tokens * spec.hidden_size) : nullptr),
        latent(program.buffers().take<bf16>(tokens * spec.latent_size)),
        group_tokens(of_groups) {}
};

void MoeBlock::connect(const Ranks& ranks, const Backend& backend, const MoeSpec& spec, int own_tokens) {
  const int size = ranks.all().size();
  ranks.all_or_none([&] {
    validate(spec);
    const int most = kMaxPairs / spec.routing.top_k / size;
    EX_CHECK(own_tokens >= 0 && own_tokens <= most, "own_tokens is {}, and must be 0 to {}", own_tokens,
             most);
    EX_CHECK(own_tokens == 0 || size == 1 || backend.reaches_peers(),
             "the {} backend cannot run with own_tokens: that takes mega, on Hopper GPUs", backend.name());
  });
  const Mailbox::Shape shape{size,
                             own_tokens > 0 ? own_tokens : kRoundTokens / size,
                             spec.routing.top_k,
                             experts_width(spec),
                             spec.routing.weight_on_input,
                             own_tokens == 0};
  ranks.open_mailboxes(backend.reaches_peers() ? std::optional(shape) : std::nullopt);
}

MoeBlock::MoeBlock(Layout& layout, const std::string& prefix, const MoeSpec& spec, const MoeNames& names)
    : backend_(&layout.backend()), ranks_(layout.ranks()), spec_(spec) {
  validate(spec);
  const Ranks all = ranks_.all();
  EX_CHECK(all.size() <= spec.num_experts, "ranks is {}, and there are only {} experts to spread over them",
           all.size(), spec.num_experts);
  own_ = all.share(spec.num_experts);
  if (spec.has_router) {
    std::vector<Module> rows = {{prefix + names.router, spec.num_experts, spec.routing.logit_bias}};
    if (spec.shared_gate) rows.push_back({prefix + "shared_expert_gate", 1});
    router_ = layout.fixed(Format::bf16_pair, rows, spec.hidden_size);
    correction_bias_ =
        layout.vector(prefix + "gate.e_score_correction_bias", spec.num_experts, Slot::Kind::optional);
    layout.table().add_alias(prefix + names.correction_bias,
                             static_cast<int>(layout.table().slots().size()) - 1);
  }

  const int width = experts_width(spec);
  const bool gated = spec.activation.gated();
  const std::vector<std::string> parts = gated ? std::vector{names.gate, names.up} : std::vector{names.up};
  up_ = layout.stack(expert_modules(prefix, spec, parts, spec.intermediate_size), width,
                     {prefix + (gated ? names.fused_up : "experts.up_proj"), 0, 0, gated ? 2 : 1,
                      spec.fused_transposed, spec.fused_interleaved},
                     own_, spec.fp8_activations);
  down_ =
      layout.stack(expert_modules(prefix, spec, {names.down}, width), spec.intermediate_size,
                   {prefix + names.fused_down, 0, 0, 1, spec.fused_transposed}, own_, spec.fp8_activations);
  layout.require(prefix + "experts", backend_->why_not(experts_op(0, nullptr, {}, nullptr)));

  if (spec.shared_size > 0) {
    // Where it cannot join the experts' sum over ranks, every rank holds all of it.
    const bool whole = spec.latent_size > 0 || ranks_.mailboxes() || ranks_.groups() > 1;
    shared_.emplace(layout, prefix + names.shared + ".", spec.hidden_size, spec.shared_size, spec.activation,
                    Mlp::Options{.whole = whole, .fused = names.fused_mlps});
  }
  if (spec.latent_size > 0) {
    latent_ = {layout.linear({prefix + names.latent_down, width}, spec.hidden_size, Slot::Kind::precise),
               layout.linear({prefix + names.latent_up, spec.hidden_size}, width, Slot::Kind::precise),
               spec.latent_norm_eps > 0 ? layout.vector(prefix + "routed_expert_norm", width) : nullptr};
  }
}

RouteOp MoeBlock::route_op(int tokens, const bf16* x, Choices choices, float* shared_gate) const {
  return {spec_.routing, spec_.num_experts, router_,    router_.bias, correction_bias_, tokens, x,
          choices.ids,   choices.weights,   shared_gate};
}

ExpertsOp MoeBlock::experts_op(int tokens, const bf16* x, Choices choices, bf16* y) const {
  ExpertsOp op{up_,    down_, spec_.activation, spec_.routing.top_k, spec_.routing.weight_on_input,
               tokens, x,     choices.ids,      choices.weights,     y};
  op.chosen_among = spec_.num_experts;
  return op;
}

MoeOp MoeBlock::with_shared(ExpertsOp experts, const Buffers& buffers) const {
  if (!shared_ || !shared_->contributes()) return {.experts = experts};
  experts.shared = buffers.shared;
  experts.shared_gate = buffers.shared_gate;
  return {{}, shared_->op(experts.tokens, experts.x, buffers.shared), experts};
}

// Ranks that have the same tokens take up to a round of them.
Peers MoeBlock::peers_for(int tokens) const {
  const Mailbox::Shape& shape = ranks_.mailboxes()->shape();
  Peers peers = ranks_.mailboxes()->peers();
  peers.experts = spec_.num_experts;
  peers.gathered = shape.gathers ? min(tokens, shape.tokens * shape.ranks) : 0;
  peers.most_tokens = shape.gathers ? ceil_div(peers.gathered, shape.ranks) : shape.tokens;
  peers.tag = ranks_.layer() * (kRoundTokens + 1) + peers.gathered;
  return peers;
}

size_t MoeBlock::scratch_bytes(int tokens) const {
  Program program;
  const Buffers buffers(program, spec_, tokens);
  MoeOp op = with_shared(experts_op(tokens, nullptr, {}, nullptr), buffers);
  if (spec_.has_router) op.route = route_op(tokens, nullptr, {}, nullptr);
  if (ranks_.mailboxes()) op.peers = peers_for(tokens);
  program.add(op);
  ranks_.all_reduce(program, nullptr, int64_t{tokens} * down_.rows, own_.parts);
  if (latent_) {
    for (const Weights& weights : {latent_->down, latent_->up}) program.add(LinearOp{weights, tokens});
  }
  return backend_->scratch_bytes(program);
}

void MoeBlock::emit_over_ranks(Program& program, MoeOp op, const Buffers& buffers) const {
  if (own_.parts == 1) return program.add(op);
  if (ranks_.groups() > 1) return emit_over_groups(program, op, buffers.group_tokens);
  if (ranks_.mailboxes()) return emit_with_peers(program, op);
  ExpertsOp& experts = op.experts;
  int* own_ids = buffers.choices.ids;  // the caller's, if it gave any, must stay as they are
  if (const auto route = std::exchange(op.route, std::nullopt)) program.add(*route);
  program.add(OwnExperts{experts.ids, static_cast<int>(experts.pairs()), own_.first, own_.count, own_ids});
  experts.ids = own_ids;
  program.add(op);
  ranks_.all_reduce(program, experts.y, int64_t{experts.tokens} * down_.rows, own_.parts);
}

void MoeBlock::emit_with_peers(Program& program, MoeOp op) const {
  ranks_.require_peers();
  const ExpertsOp& all = op.experts;
  if (!ranks_.mailboxes()->shape().gathers) {
    op.peers = peers_for(all.tokens);
    EX_CHECK(all.tokens <= op.peers->most_tokens, "x has {} tokens, and own_tokens is {}", all.tokens,
             op.peers->most_tokens);
    return program.add(op);
  }
  // Every rank has all the tokens, and needs all their ids and results. Each owns a slice.
  if (const auto route = std::exchange(op.route, std::nullopt)) program.add(*route);
  if (latent_ && op.shared) program.add(*std::exchange(op.shared, std::nullopt));
  for (int done = 0; done < all.tokens;) {
    const Peers peers = peers_for(all.tokens - done);
    const int first = min(peers.most_tokens * peers.rank, peers.gathered);
    MoeOp slice = slice_of(op, done + first, min(peers.most_tokens, peers.gathered - first));
    slice.experts.y += int64_t{done} * down_.rows;
    slice.peers = peers;
    program.add(slice);
    done += peers.gathered;
  }
}

void MoeBlock::emit_over_groups(Program& program, MoeOp op, std::span<const int> group_tokens) const {
  const TokenOwners owners(ranks_, op.experts.tokens, group_tokens);
  // Every rank of a group needs all its tokens' ids, and with latent experts, their shared expert's results.
  if (op.route && (ranks_.size() > 1 || latent_ || !ranks_.mailboxes()))
    program.add(*std::exchange(op.route, std::nullopt));
  if (latent_ && op.shared) program.add(*std::exchange(op.shared, std::nullopt));

  MoeOp own = slice_of(op, owners.first(), owners.count());
  own.experts.y += int64_t{owners.first()} * down_.rows;
  if (ranks_.mailboxes()) {
    ranks_.require_peers();
    own.peers = peers_for(owners.count());
    own.peers->most_tokens = owners.most();
    program.add(own);
  } else {
    if (own.shared) program.add(*own.shared);
    emit_exchange(program, own.experts, owners);
  }
  owners.share_in_group(program, op.experts.y, down_.rows);
}

// The shared expert joins after the sum, so a token's bits do not depend on which rank owns it.
void MoeBlock::emit_exchange(Program& program, const ExpertsOp& own, const TokenOwners& owners) const {
  const Program::Scope scope(program);
  const int width = down_.rows, pairs = owners.total() * own.top_k;
  bf16* rows = program.buffers().take<bf16>(size_t{1} * owners.total() * width);
  const Choices choices{program.buffers().take<int>(pairs), program.buffers().take<float>(pairs)};
  owners.dispatch(program, {{own.x, rows, sizeof(bf16) * width},
                            {own.ids, choices.ids, sizeof(int) * own.top_k},
                            {own.weights, choices.weights, sizeof(float) * own.top_k}});
  program.add(OwnExperts{choices.ids, pairs, own_.first, own_.count, choices.ids});
  program.add(experts_op(owners.total(), rows, choices, rows));
  owners.combine(program, rows, width, own.y);
  if (own.shared && own.tokens > 0)
    program.add(AddRows{own.shared, own.shared_gate, own.tokens, width, own.y});
}

void MoeBlock::emit(Program& program, const MoeOp& op, const Buffers& buffers) const {
  if (!latent_) return emit_over_ranks(program, op, buffers);
  const ExpertsOp& whole = op.experts;
  const int tokens = whole.tokens;
  const int width = spec_.latent_size;
  bf16* latent = buffers.latent;
  MoeOp narrow = op;
  narrow.experts.x = narrow.experts.y = latent;
  narrow.experts.shared = nullptr;

  program.add(product(latent_->down, tokens, whole.x, latent));
  emit_over_ranks(program, narrow, buffers);
  if (latent_->norm)
    program.add(NormOp{latent_->norm, spec_.latent_norm_eps, tokens, width, latent, width, latent, width});
  program.add(product(latent_->up, tokens, latent, whole.y));
  if (whole.shared) program.add(AddRows{whole.shared, whole.shared_gate, tokens, spec_.hidden_size, whole.y});
}

void MoeBlock::forward(Program& program, int tokens, const bf16* x, bf16* y, int* ids,
                       std::span<const int> group_tokens) const {
  require_router();
  const Buffers buffers(program, spec_, tokens, group_tokens);
  const Choices choices{ids ? ids : buffers.choices.ids, buffers.choices.weights};
  MoeOp op = with_shared(experts_op(tokens, x, choices, y), buffers);
  op.route = route_op(tokens, x, choices, buffers.shared_gate);
  emit(program, op, buffers);
}

void MoeBlock::forward(Program& program, int tokens, const bf16* x, Choices choices, bf16* y,
                       std::span<const int> group_tokens) const {
  const Buffers buffers(program, spec_, tokens, group_tokens);
  // The shared expert's gate is a row of the router.
  if (spec_.shared_gate) program.add(route_op(tokens, x, buffers.choices, buffers.shared_gate));
  emit(program, with_shared(experts_op(tokens, x, choices, y), buffers), buffers);
}

void MoeBlock::serve(Program& program, std::span<const int> group_tokens) const {
  emit_over_groups(program, {.experts = experts_op(0, nullptr, {}, nullptr)}, group_tokens);
}

void MoeBlock::require_router() const {
  EX_CHECK(spec_.has_router, "this layer has no router of its own: pass ids and weights");
}

void MoeBlock::route(Program& program, int tokens, const bf16* x, Choices choices, bool ids_given) const {
  require_router();
  const Buffers buffers(program, spec_, tokens);
  RouteOp op = route_op(tokens, x, choices, buffers.shared_gate);
  op.ids_given = ids_given;
  program.add(op);
}

void MoeBlock::experts(Program& program, int tokens, const bf16* x, Choices choices, bf16* y,
                       std::span<const int> group_tokens) const {
  emit(program, {.experts = experts_op(tokens, x, choices, y)},
       Buffers(program, spec_, tokens, group_tokens));
}

}  // namespace expertly
