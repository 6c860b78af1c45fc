// Reads the messages that a multiprocessing.Connection sends, without ever waiting for one.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace expertly::python {

class FrameReader {
 public:
  explicit FrameReader(int socket) : socket_(socket) {}

  // The next message, if all of it has come. It is valid until the next call. After a null, the socket has
  // been emptied, and the next call looks again.
  std::optional<std::string_view> next();

  bool closed() const { return closed_; }  // by the other end, or by an error

 private:
  void receive(size_t frame_bytes);

  int socket_;
  std::string buffer_;
  size_t begin_ = 0, end_ = 0;  // of the bytes that have come and were not handed out
  bool emptied_ = false, closed_ = false;
};

}  // namespace expertly::python
