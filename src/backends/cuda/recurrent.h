// The kernels of RecurrentOp and GateOp. They need neither TMA nor wgmma.
#pragma once

#include "backends/cuda/dispatch.h"
#include "core/carver.h"
#include "ops/ops.h"
#include "ops/recurrent.h"

namespace expertly::gpu {

void gate(const GateOp& op, Stream stream);

// Whether the token-by-token kernel can apply this gate as it writes its y.
bool can_gate(const RecurrentOp& op, const GateOp& gate);

// A product from a low rank to the heads' time steps or gates, which the token-by-token kernel can make
// itself. It then does not write the product's y.
constexpr int kWidenedWidth = 128;  // of a head, and the rank
struct Widening {
  const bf16* weights = nullptr;  // none for no product
  const bf16* x = nullptr;
  int64_t x_stride = 0;

  // Empty, unless `product` makes just these columns, and the step is so small that this pays.
  static Widening of(const LinearOp& product, const HeadColumns& columns, const RecurrentOp& op);
};
struct Widenings {
  Widening time_step, gate;
};

// Token by token, for the first `sequences`. A token's bits do not depend on where steps begin and end.
void recur(const RecurrentOp& op, int sequences, const GateOp* gate, Stream stream,
           const Widenings& widenings = {}, const QuantizeOp& rounded = {});

// Whether recur() can store an FP8 copy in place of y.
bool can_round(const RecurrentOp& op);

// One of a run of replays, of different layers, with nothing between them in the stream.
void replay(const RecurrentOp& op, bool is_first, Stream stream);

// By chunks, on the tensor cores, for the sequences that prefill.
bool has_chunked_kernel(const RecurrentOp& op);
size_t chunked_scratch_bytes(const RecurrentOp& op);
void recur_by_chunks(const RecurrentOp& op, std::byte* scratch, Stream stream);
void convolve_prompts(const RecurrentOp& op, std::byte* scratch, Stream stream);  // its first kernel alone

}  // namespace expertly::gpu
