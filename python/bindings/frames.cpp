#include "frames.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <utility>

namespace expertly::python {
namespace {

constexpr size_t kBufferBytes = 1 << 16;

struct Header {
  size_t bytes, message_bytes = 0;
};

uint64_t big_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (const unsigned char byte : bytes) value = value << 8 | byte;
  return value;
}

// A length has four bytes, or from 2 GiB on, eight after a -1. One that has not all come reads as 0.
Header header_of(std::string_view frame) {
  const size_t start = frame.starts_with("\xff\xff\xff\xff") ? 4 : 0, end = start ? 12 : 4;
  return {end, frame.size() < end ? 0 : big_endian(frame.substr(start, end - start))};
}

}  // namespace

std::optional<std::string_view> FrameReader::next() {
  while (true) {
    const std::string_view held(buffer_.data() + begin_, end_ - begin_);
    const Header header = header_of(held);
    const size_t frame_bytes = header.bytes + header.message_bytes;
    if (held.size() >= frame_bytes) {
      begin_ += frame_bytes;
      return held.substr(header.bytes, header.message_bytes);
    }
    if (held.empty() && buffer_.size() > kBufferBytes) {  // a reply may have gigabytes of logits
      std::string().swap(buffer_);
      begin_ = end_ = 0;
    }
    if (std::exchange(emptied_, false) || closed_) return {};
    receive(frame_bytes);
  }
}

void FrameReader::receive(size_t frame_bytes) {
  if (begin_ > 0) std::memmove(buffer_.data(), buffer_.data() + begin_, end_ - begin_);
  end_ -= std::exchange(begin_, 0);
  buffer_.resize(std::max({buffer_.size(), kBufferBytes, frame_bytes}));
  const auto room = static_cast<ssize_t>(buffer_.size() - end_);
  const ssize_t count = recv(socket_, buffer_.data() + end_, room, MSG_DONTWAIT);
  if (count < 0 && errno == EINTR) return;
  closed_ = count == 0 || (count < 0 && errno != EAGAIN);
  emptied_ = count < room;  // which saves the call that would find nothing
  end_ += std::max<ssize_t>(count, 0);
}

}  // namespace expertly::python
