#pragma once

#include "config/draft_spec.h"
#include "model/layer.h"

namespace expertly {

// A few layers that guess the model's next tokens from its hidden states. Each kind is one file in drafts/.
//
// Most draft by rounds: the entry at position p reads the hidden state there and the token at p + 1, and
// makes a state that predicts p + 2, and that stands in for the model's in the next round. A block drafter
// instead fills in a block of masks in one pass.
class DraftModel {
 public:
  struct Traits {
    int cache = 0;  // the first of its own
    int layers = 1;
    std::vector<int> taps{};  // the layers whose inputs it reads; with none, it reads the last norm's output
    int streams = 1;          // in each of its states; a wide residual's several lie in the step's `taps`
    std::optional<int> mask_token{};  // a block drafter's
    int most_drafts = kMaxDrafts;
    Weights output_head{};
  };

  // What a draft may take from the model.
  struct Shared {
    const ModelSpec& spec;
    Weights embedding, output_head;
  };

  // Rows of hidden states.
  struct Hidden {
    const bf16* rows;
    const int* order = nullptr;  // if given, token t has row order[t]
  };

  virtual ~DraftModel() = default;

  const Traits& traits() const { return traits_; }

  // Where the model leaves the states that the draft reads, and a pass leaves its own.
  bf16* states(const Step& step) const { return traits_.streams > 1 ? step.taps : step.hidden; }

  // Those that may have experts, which other attention groups' passes need too.
  virtual std::span<const Layer> layers() const { return {}; }

  // From the step's `taps`, makes the states that the draft reads, in the step's `hidden`.
  virtual void emit_fusion(Program& /*program*/, const Step& /*step*/) const {}

  // Lists a pass, whose states may replace those that it reads. It leaves what emit_logits takes in the
  // step's `hidden`. `iota` holds 0, 1, 2 and so on.
  virtual void emit(Program& program, const Step& step, Hidden hidden, const int* iota) const = 0;

  // The logits of a pass's states, [rows, the model's vocabulary].
  virtual void emit_logits(Program& program, Hidden hidden, int rows, float* logits) const;

 protected:
  // The output head is most of what a draft reads, and its errors can change no token, so this is in FP8.
  static Weights cheaper_copy(Layout& layout, const Weights& output_head);

  // Rows of `width`, normalised into y.
  static NormOp normalized(const float* weight, float eps, int tokens, int width, Hidden x, bf16* y,
                           int y_stride);

  Traits traits_;
};

std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model, const MtpSpec& spec);
std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model,
                                       const EagleSpec& spec);
std::unique_ptr<DraftModel> make_draft(Layout& layout, const DraftModel::Shared& model,
                                       const DflashSpec& spec);

// For a spec that is wide.
std::unique_ptr<DraftModel> make_wide_mtp(Layout& layout, const DraftModel::Shared& model,
                                          const MtpSpec& spec);

}  // namespace expertly
