#include "model/draft_model.h"

#include "model/output_head.h"

namespace expertly {

void DraftModel::emit_logits(Program& program, Hidden hidden, int rows, float* logits) const {
  program.add(logits_product(traits_.output_head, rows, hidden.rows, hidden.order, logits));
}

Weights DraftModel::cheaper_copy(Layout& layout, const Weights& output_head) {
  const Weights shape{.format = Format::fp8, .rows = output_head.rows, .cols = output_head.cols};
  if (output_head.format != Format::bf16 || shape.cols % kScaleBlock != 0 ||
      !layout.backend().why_not(shape).empty())
    return output_head;
  return layout.converted("lm_head", output_head, shape.format);
}

NormOp DraftModel::normalized(const float* weight, float eps, int tokens, int width, Hidden x, bf16* y,
                              int y_stride) {
  return {.weight = weight,
          .eps = eps,
          .tokens = tokens,
          .width = width,
          .x = x.rows,
          .x_stride = width,
          .y = y,
          .y_stride = y_stride,
          .token_ids = x.order};
}

}  // namespace expertly
