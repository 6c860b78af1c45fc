// The tasks that reach into other ranks' mailboxes. ops/peers.h has the protocol.
#pragma once

#include <cuda/atomic>
#include <cuda/ptx>

#include "backends/cuda/teams.cuh"
#include "backends/mega/plan.h"
#include "backends/ptx/memory.cuh"

namespace expertly::mega {

// Whether a rank barrier has timed out. The whole warp must call: the vote tells the compiler that its lanes
// branch alike.
__device__ __forceinline__ bool is_broken(const Peers& peers) {
  return __any_sync(gpu::kAllLanes, __ldcg(&peers.header(peers.rank).broken) != 0);
}

// Step 1 of the protocol, for one of `shares` teams: offers this rank's ids and tokens. FP8 tokens are
// quantised straight into the mailbox instead.
template <class Team>
__device__ __forceinline__ void offer_share(Team team, const Exchange& exchange, int share, int shares) {
  const Peers& peers = exchange.peers;
  if (is_broken(peers)) return;  // a late peer may be sorting an earlier call's ids
  const int first = share * team.size() + team.rank();
  for (int pair = first; pair < exchange.own_pairs; pair += shares * team.size()) {
    const int id = exchange.own_ids[pair];
    if (id < 0 || id >= peers.experts) continue;
    const int holder = peers.holder_of(id);
    peers.at<int>(holder, peers.layout.ids)[pair * peers.size + peers.rank] = id - peers.first_expert(holder);
  }
  auto* rows = peers.at<uint4>(peers.rank, peers.layout.rows);
  for (int64_t piece = first; piece < exchange.own_pieces; piece += shares * team.size())
    ptx::store16(rows + piece, __ldcg(static_cast<const uint4*>(exchange.own_rows) + piece));
}

// A barrier across the ranks, for one warp: lane i tells rank i, and waits for it. A rank that has waited in
// vain tells nobody again, so that a late peer fails too rather than summing what was never written.
//
// Every branch is a vote. One that lanes could take apart would cost the whole producer its uniform
// registers.
__device__ __forceinline__ void rank_barrier(const Exchange& exchange) {
  using Counter = cuda::atomic_ref<uint32_t, cuda::thread_scope_system>;
  const Peers& peers = exchange.peers;
  if (is_broken(peers)) return;
  const int peer = ::min(gpu::WarpTeam::rank(), peers.size - 1);
  Mailbox::Header& own = peers.header(peers.rank);
  Mailbox::Header& other = peers.header(peer);
  constexpr uint32_t kCount = (1 << kBarrierBits) - 1;
  const uint32_t last = __shfl_sync(gpu::kAllLanes, __ldcg(own.barriers + peers.rank), 0);
  const uint32_t barrier = peers.tag << kBarrierBits | ((last + 1) & kCount);
  other.tokens[peers.rank] = exchange.own_tokens;
  Counter(other.barriers[peers.rank]).store(barrier, cuda::memory_order_release);

  const uint64_t deadline = cuda::ptx::get_sreg_globaltimer() + peers.timeout_ns;
  for (uint32_t absent = 1; absent != 0;) {
    const bool late = __any_sync(gpu::kAllLanes, cuda::ptx::get_sreg_globaltimer() > deadline);
    const uint32_t reached = Counter(own.barriers[peer]).load(cuda::memory_order_acquire);
    // A peer that is a barrier ahead has already found the tags alike.
    absent = __ballot_sync(gpu::kAllLanes, reached != barrier && ((reached - barrier) & kCount) != 1);
    if (absent == 0 || !late) continue;
    own.broken = 1;
    *peers.missing = __ffs(static_cast<int>(absent)) - 1;
    return;
  }
}

// How many of the mailbox's ids may be set. The whole warp must call.
__device__ __forceinline__ int offered_pairs(const Exchange& exchange) {
  const Peers& peers = exchange.peers;
  const int tokens = __ldcg(peers.header(peers.rank).tokens + gpu::WarpTeam::rank() % kMaxPeers);
  const int most = ::min(__reduce_max_sync(gpu::kAllLanes, tokens), peers.most_tokens);
  return is_broken(peers) ? 0 : most * exchange.top_k * peers.size;
}

// The rank that owns a sorted row, and which of its pairs that is.
struct Origin {
  uint32_t owner, pair;

  __device__ Origin(const Peers& peers, uint32_t source)
      : owner(source % static_cast<uint32_t>(peers.size)), pair(source / static_cast<uint32_t>(peers.size)) {}
};

constexpr int kPiecesInFlight = 8;  // a thread loads so many pieces of 16 bytes at once

// Step 2, for one of `warps` warps: fetches a tile's tokens, and clears their ids for the next call.
__device__ __forceinline__ void pull_share(const Exchange& exchange, const gpu::Tile& tile, int warp,
                                           int warps) {
  const Peers& peers = exchange.peers;
  const int lane = gpu::WarpTeam::rank();
  const int runs = ceil_div(exchange.row_pieces, 32 * kPiecesInFlight);
  for (int run = warp; run < tile.tokens * runs; run += warps) {
    const int64_t row = tile.first_token + run / runs;
    const int source = exchange.sources[row];
    const auto [owner, pair] = Origin(peers, source);
    const int64_t owners_row = pair / exchange.pairs_per_row;
    const int first = run % runs * 32 * kPiecesInFlight + lane;
    const uint4* from = peers.at<uint4>(owner, peers.layout.rows) + owners_row * exchange.row_pieces;
    uint4 pieces[kPiecesInFlight] = {};
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i) {
      if (first + 32 * i < exchange.row_pieces) pieces[i] = __ldcg(from + first + 32 * i);
    }
    const float* scales = peers.at<float>(owner, peers.layout.scales) + owners_row * exchange.row_scales;
    for (int i = run % runs * 32 + lane; i < exchange.row_scales; i += 32 * runs)
      exchange.scales[row * exchange.row_scales + i] = __ldcg(scales + i);
    auto* to = reinterpret_cast<uint4*>(exchange.rows + row * exchange.width);
#pragma unroll
    for (int i = 0; i < kPiecesInFlight; ++i)
      ptx::store16(to + first + 32 * i, pieces[i], first + 32 * i < exchange.row_pieces);
    if (first == 0) peers.at<int>(peers.rank, peers.layout.ids)[source] = -1;
  }
}

// Step 3: the team that has just stored a tile of the second GEMM sends it to the tokens' owners, in whole
// lines.
template <class C, class Team>
__device__ __forceinline__ void send_back(Team team, const Exchange& exchange, const gpu::Tile& tile) {
  constexpr int kLanes = C::kRows / 8;  // so many threads share a row
  constexpr int kApart = Team::size() / kLanes;
  constexpr int kPieces = C::kTokens / kApart;
  const Peers& peers = exchange.peers;
  const int col = tile.row_tile * C::kRows + team.rank() % kLanes * 8;
  const int first = team.rank() / kLanes;
  if (col >= exchange.width) return;
  uint4 pieces[kPieces];
  int sources[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int64_t row = tile.first_token + ::min(first + i * kApart, tile.tokens - 1);
    pieces[i] = __ldcg(reinterpret_cast<const uint4*>(exchange.rows + row * exchange.width + col));
    sources[i] = exchange.sources[row];
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const auto [owner, pair] = Origin(peers, sources[i]);
    ptx::store16(peers.at<bf16>(owner, peers.layout.results) + int64_t{pair} * exchange.width + col,
                 pieces[i], first + i * kApart < tile.tokens);
  }
}

// Step 4, for one of `shares` teams: fetches every rank's sums.
template <class Team>
__device__ __forceinline__ void gather_share(Team team, const Exchange& exchange, int share, int shares) {
  const Peers& peers = exchange.peers;
  const uint32_t each = peers.most_tokens * (exchange.width / 8);
#pragma unroll 4
  for (uint32_t piece = share * team.size() + team.rank(); piece < exchange.y_pieces;
       piece += shares * team.size())
    static_cast<uint4*>(exchange.y)[piece] =
        __ldcg(peers.at<uint4>(piece / each, peers.layout.sums) + piece % each);
}

// Fills the output with NaN in place of the last step, so that nobody takes a failed call for a result.
template <class Team>
__device__ __forceinline__ void spoil_share(Team team, const Exchange& exchange, int share, int shares) {
  for (int64_t piece = share * team.size() + team.rank(); piece < exchange.y_pieces;
       piece += shares * team.size())
    static_cast<uint4*>(exchange.y)[piece] = {~0U, ~0U, ~0U, ~0U};
}

}  // namespace expertly::mega
