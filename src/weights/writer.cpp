#include "weights/writer.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <map>
#include <unordered_map>
#include <utility>

#include "core/check.h"
#include "core/parallel.h"
#include "ops/encode.h"
#include "weights/extent.h"

namespace expertly {
namespace {

constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kStagingBytes = 16 * kMiB;

// The threads that read, and the most that each holds. A CPU's chunk stays in its core's cache, and a GPU's
// is large enough to hide the driver's calls.
struct Readers {
  int threads;
  size_t share;
};

Readers readers_for(Device device, int most_threads) {
  if (device.is_gpu()) return {min(thread_count(), 16), 8 * kMiB};
  const int threads = min(thread_count(), most_threads);
  return {threads, min(kMiB, kStagingBytes / threads)};
}

bool is_floats(const Write& write) { return (write.pieces & kCodes) && is_wide_float(write.dtype); }

// Otherwise it is a bias or a few scales, which come in one piece.
bool comes_by_rows(const Write& write, Format format) {
  return (write.pieces & kCodes) || (write.pieces == kScales && is_four_bit(format));
}

size_t bytes_of(const Write& write) { return size_t{1} * write.rows * write.cols * size_of(write.dtype); }

// A multiple of the granule, so that chunks can be quantised apart.
int rows_in_chunk(const Write& write, const Weights& to, size_t chunk_bytes) {
  const int64_t spacing = max<int64_t>(min(write.row_stride, write.col_stride), 1);
  const bool with_gaps = write.from && write.from->file && write.row_stride > write.cols * spacing;
  const size_t row_bytes = (with_gaps ? write.row_stride : write.cols * spacing) * size_of(write.dtype);
  const size_t granule = write.from ? to.row_granule() : kScaleBlock;  // noise is the same in every format
  return static_cast<int>(max<size_t>(chunk_bytes / row_bytes / granule, 1) * granule);
}

Job store_job(const Write& write, const Source& source, const Weights& to, const float* amax, Alarm alarm) {
  if (is_floats(write)) return encode_job(source, to, amax, alarm);
  if (write.pieces == kCodes) return StoreCodes{{source, to, alarm}};
  if (write.pieces == kBias) return Convert{source, to.rows, 1, to.bias, DType::f32, alarm};
  if (comes_by_rows(write, to.format)) return StoreGroupScales{{source, to, alarm}, to.cols / write.cols};
  if (has_block_scales(to.format))
    return Convert{source, write.rows, write.cols, to.scales, DType::f32, alarm};
  // One scale for the matrix is repeated for every row.
  const Source repeated{source.data, source.dtype, write.rows == 1 ? 0 : source.row_stride};
  return Convert{repeated, to.rows, 1, to.scales, DType::f32, alarm, write.reciprocal};
}

}  // namespace

Writer::Writer(Device device, const Backend& backend)
    : device_(device), runtime_(Runtime::of(device)), backend_(backend), status_(device, sizeof(Status)) {
  for (Lane& lane : lanes_) lane.stream = runtime_.create_stream();
}

void Writer::write(const Write& write, const Weights& to) {
  queue_.push_back({write, to, static_cast<int>(queue_.size()) + 1, route_of(write, to)});
}

void Writer::fill_randomly(const Slot& slot, int index) {
  const Weights& to = slot.weights;
  const Write write{nullptr, index, kMatrix, DType::bf16, to.rows, to.cols};
  // Products keep the size of their input.
  float deviation =
      slot.is_vector() && slot.kind != Slot::Kind::taps ? 0.01F : 1 / std::sqrt(static_cast<float>(to.cols));
  // Attention makes tokens alike. Embeddings that outweigh it keep them apart, and so their experts.
  if (slot.module.ends_with("embed_tokens")) deviation = 8;
  const bool multiplies =
      slot.kind == Slot::Kind::gain || slot.kind == Slot::Kind::factor || slot.kind == Slot::Kind::buffer;
  const float mean = multiplies ? 1 : 0;
  const FillRandom noise{nullptr, 0, to.cols, mean, deviation, static_cast<uint64_t>(index) << 32};
  queue_.push_back({write, to, 0, Route::random, noise});
}

Writer::Route Writer::route_of(const Write& write, const Weights& to) const {
  const Incoming& from = *write.from;
  if (from.file) return Route::gathered;
  if (from.tensor.device == device_) return Route::in_place;
  const Extent chunk(write, 0, min(write.rows, rows_in_chunk(write, to, kStagingBytes)));
  return from.tensor.device.is_gpu() || chunk.is_one_run() ? Route::copied : Route::gathered;
}

bool Writer::uses_buffer(Route route) const {
  return device_.is_gpu() ? route == Route::gathered : route != Route::in_place;
}

std::vector<Writer::Task> Writer::cut(std::span<const QueuedWrite> pending, size_t share) const {
  std::vector<Task> tasks;
  for (const QueuedWrite& queued : pending) {
    if (joins_batch(queued)) continue;
    const Write& write = queued.write;
    // Few rows of a transposed matrix would be many short reads.
    const bool shared = queued.route == Route::in_place ||
                        (queued.route == Route::gathered && write.row_stride >= write.col_stride);
    const bool whole =
        !comes_by_rows(write, queued.to.format) || (queued.route == Route::in_place && device_.is_gpu());
    const int chunk_rows =
        whole ? write.rows : min(write.rows, rows_in_chunk(write, queued.to, shared ? share : kStagingBytes));
    const int task_rows = is_floats(write) && has_matrix_scale(queued.to.format) ? write.rows : chunk_rows;
    const size_t buffer_bytes = !uses_buffer(queued.route)      ? 0
                                : queued.route == Route::random ? sizeof(bf16) * chunk_rows * write.cols
                                                                : Extent(write, 0, chunk_rows).bytes();
    for (int first = 0; first < write.rows; first += task_rows)
      tasks.push_back({&queued, first, min(task_rows, write.rows - first), chunk_rows, buffer_bytes});
  }
  return tasks;
}

// Calls use(source), which must queue all that reads it.
template <class Use>
void Writer::fetch(const QueuedWrite& queued, int first, int rows, Staging& staging, Lane& lane,
                   const Use& use) {
  const Stream stream = lane.stream.get();
  std::unique_lock lock(lane.staging_mutex, std::defer_lock);
  const auto take_staging = [&](size_t bytes) {
    if (!device_.is_gpu()) return staging.buffer;
    lock.lock();
    if (bytes > lane.staging.size()) {
      lane.staging = {};
      lane.staging = Memory(device_, max(bytes, kStagingBytes));
    }
    return lane.staging.data();
  };

  if (queued.route == Route::random) {
    FillRandom noise = queued.noise;
    noise.to = reinterpret_cast<bf16*>(take_staging(sizeof(bf16) * rows * noise.cols));
    noise.rows = rows;
    noise.seed |= first;
    backend_.run(noise, stream);
    return use(Source{noise.to, DType::bf16, noise.cols});
  }
  const Extent extent(queued.write, first, rows);
  if (queued.route == Route::in_place) return use(extent.original());
  if (queued.route == Route::gathered) {
    if (staging.wait_until_free) staging.wait_until_free();
    extent.gather(staging.buffer);
  }
  std::byte* staged = take_staging(extent.bytes());
  if (queued.route == Route::copied) {
    const Runtime& copier = device_.is_gpu() ? runtime_ : Runtime::of(queued.write.from->tensor.device);
    const Handle entered = device_.is_gpu() ? nullptr : copier.enter();
    extent.copy(staged, copier, stream);
    if (!device_.is_gpu()) copier.synchronize(stream);
  } else if (staged != staging.buffer) {
    runtime_.copy(staged, staging.buffer, extent.bytes(), stream);
    staging.wait_until_free = runtime_.mark(stream);
  }
  use(extent.copied_to(staged));
}

void Writer::perform(const Task& task, Staging& staging, Lane& lane, float* amax) {
  const QueuedWrite& queued = *task.queued;
  const Stream stream = lane.stream.get();
  const Alarm alarm{&status()->alarm, queued.id};
  const auto for_each_chunk = [&](bool measure, bool store) {
    for (int first = task.first; first < task.first + task.rows; first += task.chunk_rows) {
      const int rows = min(task.chunk_rows, task.first + task.rows - first);
      const Weights to =
          comes_by_rows(queued.write, queued.to.format) ? queued.to.slice(first, rows) : queued.to;
      fetch(queued, first, rows, staging, lane, [&](const Source& source) {
        if (measure) backend_.run(Measure{source, rows, to.cols, amax, alarm}, stream);
        if (store) backend_.run(store_job(queued.write, source, to, amax, alarm), stream);
      });
    }
  };
  if (!is_floats(queued.write) || !has_matrix_scale(queued.to.format)) return for_each_chunk(false, true);
  const bool one_chunk = task.rows <= task.chunk_rows;
  runtime_.zero(amax, sizeof(float), stream);
  for_each_chunk(true, one_chunk);
  if (!one_chunk) for_each_chunk(false, true);
}

void Writer::perform_all(std::span<const Task> tasks, int threads, const Report& report) {
  if (tasks.empty()) return;
  threads = min(threads, static_cast<int>(tasks.size()));
  const size_t each = round_up(std::ranges::max(tasks, {}, &Task::buffer_bytes).buffer_bytes, size_t{4096});
  if (each * threads > buffers_bytes_) {
    buffers_ = nullptr;
    buffers_bytes_ = 0;
    buffers_ = runtime_.allocate_host(each * threads);
    buffers_bytes_ = each * threads;
  }
  std::vector<Staging> stagings(threads);
  for (int rank = 0; rank < threads; ++rank)
    stagings[rank].buffer = static_cast<std::byte*>(buffers_.get()) + rank * each;

  share_out(std::ssize(tasks), threads, [&](int64_t index, int rank) {
    const Handle entered = rank == 0 ? nullptr : runtime_.enter();
    const Task& task = tasks[index];
    perform(task, stagings[rank], lanes_.at(index % kLanes), &status()->amax[rank][index % kLanes]);
    report(task.bytes(), rank);
  });
  synchronize();
}

// An expert's matrix is too small to fill a GPU, and is quantised in less time than a launch takes.
bool Writer::joins_batch(const QueuedWrite& queued) {
  return queued.route == Route::in_place && is_floats(queued.write) && has_block_scales(queued.to.format);
}

void Writer::launch_batches(std::span<const QueuedWrite> pending, const Report& report) {
  std::map<int64_t, std::vector<QuantizeFp8>> by_size;
  size_t bytes = 0;
  for (const QueuedWrite& queued : pending) {
    if (!joins_batch(queued)) continue;
    const Source source = Extent(queued.write, 0, queued.write.rows).original();
    const QuantizeFp8 job{source, queued.to, nullptr, {&status()->alarm, queued.id}};
    by_size[job.tasks()].push_back(job);
    bytes += bytes_of(queued.write);
  }
  if (by_size.empty()) return;
  // One stream keeps each copy of the table behind the batch that read it last. The vectors are pageable, so
  // a copy has read its own by the time that it returns.
  const Stream stream = lanes_[0].stream.get();
  for (const auto& [tasks, jobs] : by_size) {
    for (size_t first = 0; first < jobs.size(); first += kMaxBatch) {
      const int count = static_cast<int>(min<size_t>(kMaxBatch, jobs.size() - first));
      runtime_.copy(status()->batch, &jobs[first], count * sizeof(QuantizeFp8), stream);
      backend_.run(JobBatch<QuantizeFp8>{status()->batch, count, static_cast<int>(tasks)}, stream);
    }
  }
  report(bytes, 0);
}

// No two of them may write the same piece.
void Writer::carry_out(std::span<const QueuedWrite> pending, const Report& report) {
  launch_batches(pending, report);
  const Readers readers = readers_for(device_, kMaxThreads);
  std::vector<Task> tasks = cut(pending, readers.share);
  size_t total = 0;
  for (const QueuedWrite& queued : pending) total += bytes_of(queued.write);
  // The rest are taken one by one: a GPU needs no help with them, or all the threads share each.
  const auto rest = std::ranges::stable_partition(tasks, [&](const Task& task) {
    return (!device_.is_gpu() || task.queued->route == Route::gathered) &&
           task.buffer_bytes <= readers.share && task.bytes() <= max(total / readers.threads, readers.share);
  });
  perform_all({tasks.begin(), rest.begin()}, readers.threads, report);
  perform_all(rest, 1, report);
  synchronize();
}

void Writer::finish(const Progress& progress) {
  const std::vector<QueuedWrite> pending = std::exchange(queue_, {});
  size_t total = 0;
  for (const QueuedWrite& queued : pending) total += bytes_of(queued.write);
  std::atomic<size_t> done = 0;
  const Report report = [&](size_t bytes, int rank) {
    done += bytes;
    if (progress && rank == 0) progress(done, total);
  };

  report(0, 0);
  for (auto first = pending.begin(), end = first; first != pending.end(); first = end) {
    std::unordered_map<int, Pieces> taken;
    for (; end != pending.end() && !(taken[end->write.slot] & end->write.pieces); ++end)
      taken[end->write.slot] |= end->write.pieces;
    carry_out({first, end}, report);
  }
  report(0, 0);

  int id = 0;
  const Stream stream = lanes_[0].stream.get();
  runtime_.copy(&id, &status()->alarm, sizeof id, stream);
  runtime_.zero(&status()->alarm, sizeof id, stream);
  runtime_.synchronize(stream);
  EX_CHECK(id == 0, "tensor {} holds a NaN, an infinity or an impossible scale",
           pending[id - 1].write.from->name);
}

uint64_t Writer::checksum(const Weights& matrix, int64_t offset) const {
  const Stream stream = lanes_[0].stream.get();
  uint64_t sum = 0;
  runtime_.zero(&status()->checksum, sizeof sum, stream);
  run(Checksum{matrix.codes, matrix.bytes_of_rows(matrix.rows), static_cast<uint64_t>(offset),
               &status()->checksum});
  runtime_.copy(&sum, &status()->checksum, sizeof sum, stream);
  runtime_.synchronize(stream);
  return sum;
}

void Writer::synchronize() const {
  for (const Lane& lane : lanes_) runtime_.synchronize(lane.stream.get());
}

}  // namespace expertly
