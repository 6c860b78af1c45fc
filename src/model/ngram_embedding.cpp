#include "model/ngram_embedding.h"

namespace expertly {
namespace {

// Checkpoints repeat the hash's constants. They follow from the config, which also sizes the table by them.
void expect_constants(SlotTable& table, const std::string& prefix, const NgramHash& hash) {
  std::vector<int64_t> sizes(hash.heads());
  for (int head = 0; head < hash.heads(); ++head) sizes[head] = hash.starts[head + 1] - hash.starts[head];
  table.expect(prefix + "layer_multipliers", {hash.multipliers, hash.multipliers + hash.order});
  table.expect(prefix + "ngram_heads_offsets", {hash.starts, hash.starts + hash.heads()});
  table.expect(prefix + "ngram_heads_vocab_sizes", sizes);
}

}  // namespace

NgramEmbedding::NgramEmbedding(Layout& layout, const std::string& layer, int hidden, const NgramSpec& spec)
    : spec_(spec), ranks_(layout.ranks()) {
  const std::string prefix = layer + "ple.";
  const int channels = Streams::kCount * hidden;
  table_ = layout.host_table(prefix + "ple_embedding.ngram_embedding", spec.rows,
                             spec.width / spec.hash.heads(), spec.shards);
  expect_constants(layout.table(), prefix + "ple_embedding.", spec.hash);
  projections_ = layout.side_by_side({Module{prefix + "key_proj", channels}.kept_precise(),
                                      Module{prefix + "value_proj", hidden}.kept_precise()},
                                     spec.width);
  key_gain_ = layout.gain(prefix + "norm_key", channels, true);
  query_gain_ = layout.gain(prefix + "norm_query", channels, true);
  convolution_gain_ = layout.gain(prefix + "norm_conv", channels, true);
  taps_ = reinterpret_cast<const float*>(layout.floats({{prefix + "conv1d", channels}}, spec.taps).codes);
  cache_ = layout.cache(
      {.keep = CacheSpec::Keep::state, .heads = 1, .width = reach() * channels, .record_width = channels});
}

void NgramEmbedding::emit(Program& program, const Step& step, ResidualStream& stream) const {
  const auto [streams, weights] = stream.widen(program);
  const Program::Scope scope(program);
  const size_t tokens = step.tokens;
  const int channels = Streams::kCount * streams.width;
  bf16* rows = program.buffers().take<bf16>(tokens * spec_.width);
  bf16* projected = program.buffers().take<bf16>(tokens * projections_.width);
  bf16* queries = program.buffers().take<bf16>(tokens * channels);
  bf16* inputs = program.buffers().take<bf16>(tokens * channels);
  const CacheView& cache = step.caches[cache_];  // a state's has the block tables of group 0
  const StepSequences sequences{step.sequence_count, step.sequences};

  program.add(LookUpNgramsOp{spec_.hash, table_.held, table_.share.first, step.tokens, sequences,
                             cache.batch.positions, cache.batch.page_starts, cache.batch.pages, step.history,
                             rows});
  ranks_.all_reduce(program, rows, int64_t{step.tokens} * spec_.width, table_.share.parts);
  projections_.emit(program, step.tokens, rows, projected);
  program.add(InjectStreamsOp{streams, stream.take_addend(), weights, query_gain_, spec_.eps, queries});
  program.add(GateNgramsOp{streams, queries, projected, projected + projections_.columns[1],
                           projections_.width, key_gain_, convolution_gain_, spec_.eps, inputs, cache.record,
                           step.verifying * (step.drafts + 1)});
  const PastInputs past{sequences, channels, reach(), inputs, reinterpret_cast<bf16*>(cache.data)};
  program.add(ConvolveStreamsOp{streams, past, taps_, spec_.taps, spec_.hash.order});
  program.add(KeepInputsOp{past, step.verifying, cache.record});
}

}  // namespace expertly
