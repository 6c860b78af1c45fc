// What drafts for a model: its own head, or a small model in another folder that reads its residual stream.
#pragma once

#include "config/mtp.h"

namespace expertly {

// A separate draft's tensors join the model's under this prefix, with any "model." dropped.
constexpr const char* kDraftPrefix = "draft.";

struct EagleSpec {
  ModelSpec own;                                       // of one Llama layer
  std::vector<int> taps;                               // the model's layers whose inputs it reads
  int vocab_size = 0;                                  // of its output head
  bool has_embedding = false, has_output_head = true;  // or else it takes the model's
  bool maps_ids = false;                               // d2t gives each of its tokens the model's id
  bool norms_each_tap = false, norms_all_taps = false;
  bool norms_residual = false;  // its stream starts from the normalised hidden state
  bool norms_output = false;    // the next draft reads the state after the last norm, and not before
};

struct DflashSpec {
  ModelSpec own;  // of a few Qwen3 layers
  std::vector<int> taps;
  int block_size = 0;  // the most tokens in a pass, with the sampled one
  int mask_token = 0;
};

using DraftSpec = std::variant<std::monostate, MtpSpec, EagleSpec, DflashSpec>;

// Reads an EAGLE-3 or DFlash draft, and throws unless it was made for a model of this shape. With `tensors`,
// it adds the draft's to them.
DraftSpec read_draft(const std::filesystem::path& folder, const ModelSpec& model,
                     std::vector<Incoming>* tensors);

}  // namespace expertly
