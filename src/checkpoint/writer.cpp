#include "checkpoint/writer.h"

#include <cmath>

#include "core/parallel.h"
#include "ops/encode.h"

namespace expertly {
namespace {

constexpr size_t kChunkBytes = size_t{16} << 20;
constexpr size_t kReadBytes = size_t{256} << 10;  // for one thread

// A whole number of scale blocks, so that chunks can be quantised apart.
int rows_in_chunk(size_t row_bytes) {
  return static_cast<int>(greater<size_t>(kChunkBytes / row_bytes / kScaleBlock, 1) * kScaleBlock);
}

}  // namespace

Writer::Writer(Device device, const Backend& backend)
    : device_(device), runtime_(Runtime::of(device)), backend_(backend), cells_(device, sizeof(Cells)) {
  for (Lane& lane : lanes_) lane.stream = runtime_.create_stream();
}

std::byte* Writer::staging(size_t bytes) {
  Memory& memory = lanes_.at(lane_).staging;
  if (bytes > memory.size()) {
    memory = {};
    memory = Memory(device_, greater(bytes, kChunkBytes));
  }
  return memory.data();
}

Writer::HostBuffer& Writer::next_host_buffer(size_t bytes) {
  HostBuffer& buffer = host_buffers_.at(host_turn_++ % host_buffers_.size());
  if (buffer.wait_until_free) buffer.wait_until_free();
  if (bytes > buffer.bytes)
    buffer = {runtime_.allocate_host(greater(bytes, kChunkBytes)), greater(bytes, kChunkBytes), {}};
  return buffer;
}

Source Writer::stage(const Write& write, int first_row, int rows) {
  const Incoming& from = *write.from;
  const int64_t element = size_of(write.dtype);
  const int64_t start = (write.offset + first_row * write.row_stride) * element;
  const auto* memory = static_cast<const std::byte*>(from.tensor.data);
  if (!from.file && from.tensor.device == device_)
    return {memory + start, write.dtype, write.row_stride, write.col_stride};

  // The source is copied as runs along its faster axis, with whatever lies between their elements.
  const bool by_rows = write.row_stride >= write.col_stride;
  const int64_t run = by_rows ? (write.cols - 1) * write.col_stride + 1 : (rows - 1) * write.row_stride + 1;
  const int64_t pitch = by_rows ? write.row_stride : write.col_stride;
  const int64_t runs = by_rows ? rows : write.cols;
  const size_t bytes = runs * run * element;
  const bool whole = pitch == run || runs == 1;
  std::byte* to = staging(bytes);
  const Source staged{to, write.dtype, by_rows ? run : write.row_stride, by_rows ? write.col_stride : run};

  if (!from.file && (whole || from.tensor.device.is_gpu())) {
    const Runtime& copier = device_.is_gpu() ? runtime_ : Runtime::of(from.tensor.device);
    for (int64_t i = 0; i < (whole ? 1 : runs); ++i) {
      copier.copy(to + i * run * element, memory + start + i * pitch * element, whole ? bytes : run * element,
                  stream());
    }
    if (!device_.is_gpu()) copier.synchronize(stream());
    return staged;
  }

  HostBuffer* buffer = device_.is_gpu() ? &next_host_buffer(bytes) : nullptr;
  std::byte* host = buffer ? static_cast<std::byte*>(buffer->memory.get()) : to;
  const size_t piece = whole ? kReadBytes : run * element;
  parallel_for(static_cast<int64_t>(ceil_div(bytes, piece)), [&](int64_t i) {
    const size_t at = start + i * (whole ? piece : pitch * element);
    const size_t size = lesser(piece, bytes - i * piece);
    if (from.file) {
      from.file->read(from.offset + at, size, host + i * piece);
    } else {
      std::memcpy(host + i * piece, memory + at, size);
    }
  });
  if (buffer) {
    runtime_.copy(to, host, bytes, stream());
    buffer->wait_until_free = runtime_.mark(stream());
  }
  return staged;
}

// fetch(first row, rows) gives those rows on the device.
template <class Fetch>
void Writer::encode(const Weights& to, int chunk_rows, Alarm alarm, const Fetch& fetch) {
  const bool measured = has_matrix_scale(to.format);
  float* amax = &cells()->amax.at(lane_);
  Source source;
  if (measured) runtime_.zero(amax, sizeof(float), stream());
  for (int first = 0; measured && first < to.rows; first += chunk_rows) {
    const int rows = lesser(chunk_rows, to.rows - first);
    source = fetch(first, rows);
    run(Measure{source, rows, to.cols, amax, alarm});
  }
  for (int first = 0; first < to.rows; first += chunk_rows) {
    const int rows = lesser(chunk_rows, to.rows - first);
    if (!measured || rows < to.rows) source = fetch(first, rows);
    run(encode_job(source, to.slice(first, rows), amax, alarm));
  }
}

Job Writer::scale_job(const Write& write, const Source& source, const Weights& to, Alarm alarm) {
  if (write.pieces == kBias) return Convert{source, to.rows, 1, to.bias, DType::f32, alarm};
  if (has_block_scales(to.format))
    return Convert{source, write.rows, write.cols, to.scales, DType::f32, alarm};
  // One scale for the matrix is repeated for every row.
  const Source repeated{source.data, source.dtype, write.rows == 1 ? 0 : source.row_stride};
  return Convert{repeated, to.rows, 1, to.scales, DType::f32, alarm, write.reciprocal};
}

void Writer::write(const Write& write, const Weights& to, int id) {
  lane_ = device_.is_gpu() ? write.slot % kLanes : 0;
  const Alarm alarm{&cells()->alarm, id};
  const bool in_place = !write.from->file && write.from->tensor.device == device_;
  const int64_t spacing = greater<int64_t>(lesser(write.row_stride, write.col_stride), 1);
  const int chunk_rows = in_place ? to.rows : rows_in_chunk(write.cols * spacing * size_of(write.dtype));
  const auto fetch = [&](int first, int rows) { return stage(write, first, rows); };

  if ((write.pieces & kCodes) && is_wide_float(write.dtype)) return encode(to, chunk_rows, alarm, fetch);
  if (write.pieces != kCodes && (write.pieces != kScales || !is_four_bit(to.format))) {
    return run(scale_job(write, fetch(0, write.rows), to, alarm));
  }
  for (int first = 0; first < to.rows; first += chunk_rows) {
    const Weights slice = to.slice(first, lesser(chunk_rows, to.rows - first));
    const Source source = fetch(first, slice.rows);
    run(write.pieces == kCodes ? Job(StoreCodes{source, slice, alarm})
                               : StoreGroupScales{source, to.cols / write.cols, slice, alarm});
  }
}

void Writer::fill_randomly(const Slot& slot, uint64_t seed) {
  const Weights& to = slot.weights;
  // Products keep the size of their input.
  float deviation = slot.is_vector() ? 0.01F : 1 / std::sqrt(static_cast<float>(to.cols));
  // Attention makes tokens alike. Embeddings that outweigh it keep them apart, and so their experts.
  if (slot.module.ends_with("embed_tokens")) deviation = 8;
  encode(to, rows_in_chunk(to.cols * sizeof(bf16)), {}, [&](int first, int rows) {
    auto* values = reinterpret_cast<bf16*>(staging(sizeof(bf16) * rows * to.cols));
    run(FillRandom{values, rows, to.cols, slot.kind == Slot::Kind::gain ? 1.0F : 0.0F, deviation,
                   seed << 32 | first});
    return Source{values, DType::bf16, to.cols};
  });
}

int Writer::finish() {
  for (const Lane& lane : lanes_) runtime_.synchronize(lane.stream.get());
  int id = 0;
  runtime_.copy(&id, &cells()->alarm, sizeof id, stream());
  runtime_.zero(&cells()->alarm, sizeof id, stream());
  runtime_.synchronize(stream());
  return id;
}

}  // namespace expertly
