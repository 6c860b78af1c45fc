#include "backends/mega/counters.h"

#include <algorithm>
#include <array>
#include <mutex>

#include "core/cuda_api.h"

namespace expertly::mega {
namespace {

struct Loan {
  uint64_t capture;
  Stream stream;
  int launches;  // 0 if the sets are free
};

// Trivially destructible, as the driver may return a set while the process exits.
std::mutex lending;
std::array<Loan, kLentSets / 2> loans;

// The driver calls this when the graph that holds the loan is destroyed.
void take_back(void* loan) {
  const std::scoped_lock lock(lending);
  *static_cast<Loan*>(loan) = {};
}

}  // namespace

int borrow_counters(Stream stream) {
  cudaStreamCaptureStatus status{};
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  EX_CUDA(cudaStreamGetCaptureInfo(static_cast<cudaStream_t>(stream), &status, &capture, &graph));
  if (status != cudaStreamCaptureStatusActive) return -1;

  std::unique_lock lock(lending);
  auto* loan = std::ranges::find_if(loans, [&](const Loan& own) {
    return own.launches > 0 && own.capture == capture && own.stream == stream;
  });
  if (loan == loans.end()) loan = std::ranges::find(loans, 0, &Loan::launches);
  if (loan == loans.end()) return -1;
  const int earlier = loan->launches;
  *loan = {capture, stream, earlier + 1};
  lock.unlock();
  if (earlier == 0) {
    cudaUserObject_t receipt = nullptr;
    EX_CUDA(cudaUserObjectCreate(&receipt, loan, take_back, 1, cudaUserObjectNoDestructorSync));
    EX_CUDA(cudaGraphRetainUserObject(graph, receipt, 1, cudaGraphUserObjectMove));
  }
  return 2 * static_cast<int>(loan - loans.begin()) + earlier % 2;
}

}  // namespace expertly::mega
