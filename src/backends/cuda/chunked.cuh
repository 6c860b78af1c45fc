// What the three kernels of the chunked recurrence pass to each other.
//
// In a chunk with incoming state S, let G_i = g_1 + ... + g_i, and <a, b>_ij = sum_c a_ic b_jc exp(G_ic -
// G_jc).
//
//   A_ij = beta_i <k, k>_ij for j < i,   T = (I + A)^-1 diag(beta),   P_ij = <q, k>_ij for j <= i
//   D = T (V - (K * exp(G)) S)           whose rows are the recurrence's updates
//   Y = (Q * exp(G)) S + P D,            S = diag(exp(G_last)) S + (K * exp(G_last - G))^T D
//
// This is the WY form of Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
// Length". Mamba-2 has A = 0 and predicts nothing. T and P need no state, so all chunks make them at once;
// only the last two lines are serial.
#pragma once

#include "backends/cuda/recurrent.h"
#include "backends/ptx/mma.cuh"

namespace expertly::gpu::chunked {

constexpr int kTokens = 16;  // one mma's depth, which also keeps exp(G) within BF16's range
constexpr int kKeys = 128;

// Runs of kLength positions, on the grid of absolute positions, so that a snapshot falls at the end of one.
template <int kLength>
struct Span {
  int sequence;
  int first;  // its first row's index among the sequence's tokens in this step, which may be negative

  // Allowing each sequence two spare spans gives its first one without a prefix sum.
  EX_HD static int count(const RecurrentOp& op) {
    return (op.tokens - op.decoding_tokens()) / kLength + 2 * (op.sequence_count - op.decoding);
  }

  __device__ static int first_of(const RecurrentOp& op, int sequence) {
    return (op.sequences[sequence].first_token - op.decoding_tokens()) / kLength +
           2 * (sequence - op.decoding);
  }

  __device__ Span(const RecurrentOp& op, int index) : sequence(op.decoding) {
    for (int end = op.sequence_count; end - sequence > 1;) {
      const int middle = (sequence + end) / 2;
      (first_of(op, middle) <= index ? sequence : end) = middle;
    }
    first = (index - first_of(op, sequence)) * kLength - op.sequences[sequence].begin % kLength;
  }
};

// One chunk of one head.
struct alignas(16) Record {
  bf16 t[kTokens][kTokens], p[kTokens][kTokens];
  // By channel: exp(G_last). By head: exp(G_i) for each token, and then exp(G_last - G_i).
  float decays[kKeys];
};

struct Params {
  RecurrentOp op;
  int width;  // of `rows`
  bf16*
      rows;  // [tokens, width]: all queries, keys and values. A decay by channel multiplies q and k by exp(G)
  bf16* late_keys;  // [tokens, heads, kKeys], only with a decay by channel: k * exp(G_last - G)
  Record* records;  // [chunks, heads]

  Params(Carver& scratch, const RecurrentOp& recurrent)
      : op(recurrent),
        width(2 * op.key_heads * kKeys + op.heads * op.value_width),
        rows(scratch.take<bf16>(size_t{1} * op.tokens * width)),
        late_keys(scratch.take<bf16>(op.decays_by_channel ? size_t{1} * op.tokens * op.heads * kKeys : 0)),
        records(scratch.take<Record>(size_t{1} * Span<kTokens>::count(op) * op.heads)) {}

  __device__ bf16* query(int64_t token, int head) const {
    return rows + token * width + op.key_head(head) * kKeys;
  }
  __device__ bf16* key(int64_t token, int head) const { return query(token, head) + op.key_heads * kKeys; }
  __device__ bf16* value(int64_t token, int head) const {
    return rows + token * width + 2 * op.key_heads * kKeys + head * op.value_width;
  }
  __device__ bf16* late_key(int64_t token, int head) const {
    return late_keys + (token * op.heads + head) * kKeys;
  }
};

// A chunk's rows in shared memory. The padding spreads them over the banks.
template <int kCols>
struct alignas(16) Rows {
  bf16 at[kTokens][kCols + 8];

  // The 16 x 16 block from this column: words 0 and 1 are of rows 0 to 7, and words 0 and 2 of the first 8
  // columns.
  __device__ void load(uint32_t (&words)[4], int col) const { ptx::ldmatrix(words, lane_row(col)); }
  __device__ void load_transposed(uint32_t (&words)[4], int col) const {
    ptx::ldmatrix_transposed(words, lane_row(col));
  }
  __device__ void store_transposed(const uint32_t (&words)[4], int col) {
    const unsigned lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      *reinterpret_cast<uint32_t*>(&at[i / 2 * 8 + lane / 4][col + i % 2 * 8 + lane % 4 * 2]) =
          ptx::movmatrix(words[i]);
  }

  // What load() would give if rows and columns changed places.
  __device__ void load_columns(uint32_t (&words)[4], int col) const {
    const unsigned lane = threadIdx.x % 32;
    ptx::ldmatrix_transposed(words, &at[lane % 16][col + lane / 16 * 8]);
  }

 private:
  __device__ const bf16* lane_row(int col) const {
    const unsigned lane = threadIdx.x % 32;
    return &at[lane / 16 * 8 + lane % 8][col + lane / 8 % 2 * 8];
  }
};

// A warp's 16 x 16 sums. Element [half][i] is in row lane / 4 + i / 2 * 8, and column half * 8 + lane % 4 * 2
// + i % 2.
struct Sums {
  float at[2][4] = {};

  __device__ static int row(int i) { return static_cast<int>(threadIdx.x % 32 / 4) + i / 2 * 8; }
  __device__ static int col(int half, int i) {
    return half * 8 + static_cast<int>(threadIdx.x % 4) * 2 + i % 2;
  }

  // Adds a times the transpose of a block from Rows::load.
  __device__ void add_product(const uint32_t (&a)[4], const uint32_t (&b)[4]) {
    ptx::mma_bf16(at[0], a, b[0], b[1]);
    ptx::mma_bf16(at[1], a, b[2], b[3]);
  }

  __device__ Sums operator+(Sums other) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) other.at[i / 4][i % 4] += at[i / 4][i % 4];
    return other;
  }

  // Calls body(element, row, column).
  template <class Body>
  __device__ void for_each(const Body& body) {
#pragma unroll
    for (int i = 0; i < 8; ++i) body(at[i / 4][i % 4], row(i % 4), col(i / 4, i % 4));
  }
};

void convolve(const Params& params, Stream stream);
void prepare(const Params& params, Stream stream);

}  // namespace expertly::gpu::chunked
