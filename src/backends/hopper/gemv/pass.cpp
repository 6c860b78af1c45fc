#include "backends/hopper/gemv/pass.h"

#include <algorithm>

#include "core/cuda_api.h"

namespace expertly::hopper::gemv {
namespace {

// TMA fetches whole blocks, and pads only four-bit ones.
bool has_whole_blocks(const Weights& weights) {
  return is_four_bit(weights.format) || weights.cols % block_cols(weights.format) == 0;
}

void share_out(Part& part, int blocks, bool whole_slots) {
  const Weights& weights = part.gemm.weights;
  const int slots = part.gemm.tokens;
  part.strip_outputs = 16 / weights.parts;
  const int strips = ceil_div(weights.rows, part.strip_outputs);
  part.strips = whole_slots ? ceil_div(strips, blocks) * slots : ceil_div(strips * slots, blocks);
  part.steps = ceil_div(weights.cols, stage_cols(weights.format));
  part.stages = min(part.steps, 2);
  part.input_rows = part.gemm.x.repeated ? 1 : slots;
  part.input_pitch = part.input_rows == 1 || is_four_bit(weights.format) ? part.input_rows : kMaxSlots;
  part.padded_cols = part.steps * stage_cols(weights.format);
  part.blocks = stage_blocks(weights.format);
  part.half_bytes = half_bytes(weights.format);
  part.half_pitch = half_pitch(weights.format);
  part.stage_bytes = part.strips * 2 * part.half_pitch;
}

int work_bytes(const Pass& pass) {
  if (pass.logits) return static_cast<int>(sizeof(uint64_t) + sizeof(float)) * kMaxExperts;
  return pass.norm.weight ? static_cast<int>(sizeof(bf16)) * pass.parts[0].padded_cols : 0;
}

bool place(Pass& pass, std::span<Part> parts) {
  int64_t used = sizeof(Header);
  int64_t reach = 0;
  const auto take = [&](int64_t bytes, int alignment = 16) {
    used = round_up(used, int64_t{alignment}) + bytes;
    return static_cast<int>(used - bytes);
  };
  for (Part& part : parts) {
    // wgmma also reads where a warpgroup's idle warps would have their strips.
    const int phantom = is_four_bit(part.gemm.weights.format) ? 0 : 2 * part.half_pitch;
    used = max<int64_t>(used, part.first_warp % 4 * phantom);
    part.ring = take(int64_t{part.stages} * part.stage_bytes, 1024);
    reach = max(reach, used + (3 - (part.first_warp + part.strips - 1) % 4) * phantom);
  }
  for (Part& part : parts) {
    const bool fp8 = is_fp8(part.gemm.weights.format);
    const int64_t scales = fp8 ? part.padded_cols / kScaleBlock : 0;
    part.inputs = take(int64_t{part.input_pitch} * part.padded_cols * (fp8 ? 1 : 2) + 16 * kMaxSlots, 128);
    part.input_scales = take(scales * part.input_rows * int64_t{sizeof(float)});
    part.weight_scales = take(scales * part.strips * 2 * int64_t{sizeof(float)});
  }
  pass.work = take(work_bytes(pass));
  return max(used, reach) <= kFollowingBytes;
}

}  // namespace

bool lay_out(Pass& pass) {
  const std::span parts(pass.parts, pass.parts[1].gemm.tokens > 0 ? 2 : 1);
  int groups = 0;
  for (Part& part : parts) {
    const Weights& weights = part.gemm.weights;
    if (weights.format == Format::mxfp4_fp8 || !has_whole_blocks(weights) || part.gemm.tokens > kMaxSlots)
      return false;
    share_out(part, multiprocessor_count(), pass.kind == Pass::Kind::down);
    // The two parts start from opposite ends, which spreads them over the SM's four schedulers.
    part.first_warp = groups == 0 ? 0 : 4 * kGroups - part.strips;
    groups += ceil_div(part.strips, 4);
  }
  if (groups > kGroups || !place(pass, parts)) return false;

  // What is left deepens the rings, first that which holds the least of its strips.
  for (bool grown = true; grown;) {
    const auto held = [](const Part& part) { return static_cast<double>(part.stages) / part.steps; };
    const size_t shallowest = std::ranges::min_element(parts, {}, held) - parts.begin();
    grown = false;
    for (size_t i = 0; i < parts.size() && !grown; ++i) {
      Part& part = parts[(shallowest + i) % parts.size()];
      if (part.stages == min(part.steps, kMaxStages)) continue;
      ++part.stages;
      grown = place(pass, parts);
      part.stages -= grown ? 0 : 1;
    }
  }
  constexpr int kEarlyBytes = 24 << 10;  // about what an SM reads in the time of one load
  const int stage_bytes = pass.parts[0].stage_bytes + pass.parts[1].stage_bytes;
  for (Part& part : parts) {
    part.early_stages = std::clamp((kEarlyBytes + stage_bytes / 2) / stage_bytes, 1, part.stages);
    part.overlaps = part.stages >= 4 && pass.kind == Pass::Kind::dense;
  }
  if (pass.kind == Pass::Kind::up)
    parts[0].early_stages = parts[0].stages;  // its token is already on its way
  return place(pass, parts);
}

}  // namespace expertly::hopper::gemv
