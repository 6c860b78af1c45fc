// An output head that is the embedding itself. Checkpoints and trainers send either name, or both.
#pragma once

#include "config/model_spec.h"
#include "weights/writer.h"

namespace expertly {

// read_checkpoint, with the tie settled as transformers settles it: a head that differs from the embedding
// unties the spec, and one that is stored alone is the embedding.
std::vector<Incoming> read_weights(const std::filesystem::path& folder, ModelSpec& spec);

// Sees that one refit keeps the head and the embedding equal, in whatever order and buckets they come.
class TiedHead {
 public:
  // Empty unless the table has an embedding and no head. `writer` must have nothing queued when this is
  // called.
  static std::optional<TiedHead> of(const SlotTable& table, Writer& writer, bool partial);

  // Throws if the bucket would untie them. `skipped` are its tensors that have no writes. In a whole refit, a
  // head that comes first is added to the writes, since the embedding may never come.
  void admit(std::span<const Incoming* const> skipped, std::vector<Write>& writes);

  // Once nothing more will come. Throws if a partial refit has changed the head alone.
  void finish();

 private:
  TiedHead(int slot, const Weights& embedding, Writer& writer, bool partial)
      : slot_(slot), embedding_(embedding), writer_(&writer), partial_(partial) {}

  int slot_;
  Weights embedding_;
  Writer* writer_;
  bool partial_;
  bool has_embedding_ = false;
  std::optional<uint64_t> early_head_;  // its checksum, until the embedding comes
};

}  // namespace expertly
