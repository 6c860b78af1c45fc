#include "model/mixers/recurrence.h"

#include "core/check.h"

namespace expertly {

Recurrence::Recurrence(Layout& layout, const RecurrentOp& op, const GateOp& gate, const Weights& output,
                       int parts)
    : ranks_(layout.ranks()), op_(op), gate_(gate), output_(output), parts_(parts) {
  EX_CHECK(op.key_width <= kMaxKeyWidth && op.value_width <= kMaxValueWidth,
           "a recurrent head has keys of width {} and values of width {}, and the limits are {} and {}",
           op.key_width, op.value_width, kMaxKeyWidth, kMaxValueWidth);
  layout.require("this model", layout.backend().why_not(op));
  const auto state = [&](int width, DType dtype, int record_width = 0) {
    return layout.cache({.keep = CacheSpec::Keep::state,
                         .heads = op.heads,
                         .width = width,
                         .dtype = dtype,
                         .record_width = record_width});
  };
  states_ = state(op.key_width * op.value_width, DType::f32, op.heads * op.record_width());
  past_inputs_ = state(Convolution::kPast * op.channels(), DType::bf16);
}

void Recurrence::emit(Program& program, const Step& step, RecurrentOp op, GateOp gate, bf16* y) const {
  op.tokens = gate.tokens = step.tokens;
  op.sequence_count = step.sequence_count;
  op.verifying = step.verifying;
  op.drafts = step.drafts;
  // Attention counts each draft as one more sequence.
  op.decoding = min(step.caches[states_].batch.decoding - step.verifying * step.drafts, step.sequence_count);
  op.sequences = step.sequences;
  op.batch_invariant = step.batch_invariant;
  op.states = reinterpret_cast<float*>(step.caches[states_].data);
  op.past_inputs = reinterpret_cast<bf16*>(step.caches[past_inputs_].data);
  op.record = step.caches[states_].record;
  op.y = gate.y = program.buffers().take<bf16>(size_t{1} * step.tokens * output_.cols);
  program.add(op);
  program.add(gate);
  program.add(product(output_, step.tokens, op.y, y));
  ranks_.all_reduce(program, y, int64_t{step.tokens} * output_.rows, parts_);
}

void share_taps(const Weights& taps, std::initializer_list<std::pair<RecurrentOp::Convolved*, int>> parts) {
  int64_t row = 0;
  for (const auto& [part, rows] : parts) {
    part->taps = reinterpret_cast<const float*>(taps.codes) + row * taps.cols;
    part->bias = taps.bias ? taps.bias + row : nullptr;
    row += rows;
  }
}

}  // namespace expertly
