#include "backends/cpu/recurrent_state.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/recurrent_state.cpp"
#include <hwy/foreach_target.h>
// foreach_target.h must come first.
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace expertly::cpu::HWY_NAMESPACE {
namespace {

// A state's columns are independent, so a strip of them takes all the tokens while it is in a near cache. The
// pass that writes one token also makes the next one's prediction, which halves the reads of the state.
template <class Tag, int kVectors>
int advance_strips(const RecurrentOp& op, int head, std::span<RecurrentToken> tokens, float* state, int col) {
  constexpr Tag kTag;
  constexpr int kWidth = static_cast<int>(hn::MaxLanes(kTag));
  const int rows = op.key_width, cols = op.value_width;
  const bool predicts = op.rule == RecurrentOp::Rule::delta;
  for (; col + kVectors * kWidth <= cols; col += kVectors * kWidth) {
    hn::Vec<Tag> predicted[kVectors], update[kVectors], read[kVectors];
    for (auto& sum : predicted) sum = hn::Zero(kTag);
    for (int k = 0; k < rows && predicts; ++k) {
      const auto key = hn::Set(kTag, tokens.front().decayed_key[k]);
      for (int v = 0; v < kVectors; ++v)
        predicted[v] = hn::MulAdd(key, hn::LoadU(kTag, state + k * cols + col + v * kWidth), predicted[v]);
    }

    for (RecurrentToken& token : tokens) {
      const RecurrentToken& next = &token == &tokens.back() ? token : (&token)[1];
      for (int v = 0; v < kVectors; ++v) {
        const auto value = hn::LoadU(kTag, &token.channels[2 * rows + col + v * kWidth]);
        update[v] = hn::Mul(hn::Set(kTag, token.beta), predicts ? hn::Sub(value, predicted[v]) : value);
        read[v] = hn::Mul(hn::Set(kTag, op.skip ? op.skip[head] : 0), value);
        predicted[v] = hn::Zero(kTag);
      }
      for (int k = 0; k < rows; ++k) {
        const auto query = hn::Set(kTag, token.channels[k]), key = hn::Set(kTag, token.channels[rows + k]);
        const auto decay = hn::Set(kTag, token.decay[k]), next_key = hn::Set(kTag, next.decayed_key[k]);
        for (int v = 0; v < kVectors; ++v) {
          float* at = state + k * cols + col + v * kWidth;
          const auto written = hn::MulAdd(key, update[v], hn::Mul(hn::LoadU(kTag, at), decay));
          hn::StoreU(written, kTag, at);
          read[v] = hn::MulAdd(query, written, read[v]);
          predicted[v] = hn::MulAdd(next_key, written, predicted[v]);
        }
      }
      for (int v = 0; v < kVectors; ++v) hn::StoreU(read[v], kTag, &token.output[col + v * kWidth]);
    }
  }
  return col;
}

}  // namespace

void advance_columns(const RecurrentOp& op, int head, std::span<RecurrentToken> tokens, float* state) {
  constexpr int kVectors = EX_AVX512 ? 8 : HWY_ARCH_ARM ? 4 : 2;  // three of each must fit in the registers
  int col = advance_strips<Floats, kVectors>(op, head, tokens, state, 0);
  col = advance_strips<Floats, kVectors / 2>(op, head, tokens, state, col);
  advance_strips<hn::CappedTag<float, 1>, 1>(op, head, tokens, state, col);
}

}  // namespace expertly::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace expertly::cpu {

HWY_EXPORT(advance_columns);

void advance_state(const RecurrentOp& op, int head, std::span<RecurrentToken> tokens, float* state) {
  HWY_DYNAMIC_DISPATCH(advance_columns)(op, head, tokens, state);
}

}  // namespace expertly::cpu
#endif
