#include "ranks/ranks.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/check.h"

namespace expertly {
namespace {

// Up to this many elements, one exchange beats two that move fewer bytes.
constexpr int64_t kShortSum = 1 << 16;

// Messages of any length travel in parts. The first holds the events of a step of over a hundred sequences.
constexpr size_t kFirstPartBytes = 16 << 10, kPartBytes = 128 << 10;

struct Complaint {
  std::array<char, 1023> text{};  // empty if all went well
  bool of_device = false;
};

Complaint complaint_of(std::string_view text, bool of_device = false) {
  Complaint complaint{.of_device = of_device};
  text.copy(complaint.text.data(), complaint.text.size() - 1);
  return complaint;
}

}  // namespace

Ranks::Ranks(std::shared_ptr<Collective> collective, Device device, const Backend& backend,
             std::optional<int> attention_ranks) {
  const int size = collective ? collective->size : 1;
  size_ = attention_ranks.value_or(size);
  EX_CHECK(!attention_ranks || (size_ >= 1 && size % size_ == 0),
           "attention_ranks is {}, and must divide ranks ({})", size_, size);
  if (!collective) return;
  EX_CHECK(collective->rank >= 0 && collective->rank < size, "there is no rank {} among {}", collective->rank,
           size);
  EX_CHECK(collective->device == device, "the device is {}, and the collective joined from {}", device.name(),
           collective->device.name());
  if (size == 1) return;
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  link_ = std::make_shared<Link>(Link{std::move(collective), &backend, runtime.create_stream(),
                                      Memory(device, kPartBytes * (size + 1))});
}

Ranks Ranks::all() const {
  Ranks all = *this;
  all.size_ = size() * groups();
  return all;
}

void Ranks::exchange(Program& program, Transfers sends, Transfers receives) const {
  for (Transfers* transfers : {&sends, &receives})
    std::erase_if(*transfers, [](const Collective::Transfer& transfer) { return transfer.bytes == 0; });
  if (sends.empty() && receives.empty()) return;
  program.add(
      HostOp{[collective = link_->collective.get(), sends = std::move(sends), receives = std::move(receives)](
                 Stream stream) { collective->exchange(sends, receives, stream); }});
}

void Ranks::all_reduce(Program& program, bf16* y, int64_t count, int parts) const {
  if (parts == 1) return;
  const Program::Scope scope(program);
  // Enough for any smaller count too, which may be gathered whole.
  const int64_t gathered = size() * min(count, max<int64_t>(kShortSum, 8 * size()));
  bf16* received = program.buffers().take<bf16>(max(gathered, count + count / size()));
  // Rank i of the group gets the elements from `i * stride` on, and its own arrive in block i.
  const auto move = [&](bf16* from, int64_t stride, bf16* to, int64_t each) {
    const size_t bytes = sizeof(bf16) * each;
    if (groups() == 1) {
      const auto call = stride == 0 ? &Collective::all_gather : &Collective::all_to_all;
      return program.add(HostOp{[=, collective = link_->collective.get()](Stream stream) {
        (collective->*call)(from, to, bytes, stream);
      }});
    }
    Transfers sends, receives;
    for (int i = 0; i < size(); ++i) {
      const int peer = group() * size() + i;
      sends.push_back({peer, from + i * stride, bytes});
      receives.push_back({peer, to + i * each, bytes});
    }
    exchange(program, std::move(sends), std::move(receives));
  };

  // Each rank sums one piece of a long array, and hands it round.
  const int64_t piece = count > kShortSum ? count / size() / 8 * 8 : 0;
  if (piece > 0) {
    bf16* summed = received + piece * size();
    move(y, piece, received, piece);
    program.add(SumRows{received, parts, piece, summed});
    move(summed, 0, y, piece);
  }
  // Every rank sums all of what is left.
  if (const int64_t left = count - piece * size(); left > 0) {
    move(y + count - left, 0, received, left);
    program.add(SumRows{received, parts, left, y + count - left});
  }
}

void Ranks::require_peers() const {
  if (const std::string reason = failure(); !reason.empty()) throw DeviceError(reason);
}

void Ranks::gather(const void* own, void* all, size_t bytes) const {
  Collective& collective = *link_->collective;
  const Runtime& runtime = Runtime::of(collective.device);
  const Handle entered = runtime.enter();
  std::byte* notes = link_->notes.data();
  const Stream stream = link_->stream.get();
  runtime.copy(notes, own, bytes, stream);
  collective.all_gather(notes, notes + kPartBytes, bytes, stream);
  runtime.copy(all, notes + kPartBytes, bytes * collective.size, stream);
  runtime.synchronize(stream);
}

template <class Note>
std::vector<Note> Ranks::gather(const Note& own) const {
  static_assert(sizeof(Note) <= kPartBytes);
  std::vector<Note> all(link_->collective->size);
  gather(&own, all.data(), sizeof own);
  return all;
}

std::vector<std::string> Ranks::all_gather(std::string_view own) const {
  if (!link_) return {std::string(own)};
  size_t length = own.size();
  std::string sent = std::string(reinterpret_cast<const char*>(&length), sizeof length).append(own);
  std::vector<std::string> all(link_->collective->size);
  std::string parts;
  for (size_t done = 0, longest = kFirstPartBytes; done < longest;) {
    const size_t bytes = min(round_up(longest - done, size_t{16}), kPartBytes);
    sent.resize(max(sent.size(), done + bytes));
    parts.resize(bytes * all.size());
    gather(&sent[done], parts.data(), bytes);
    done += bytes;
    for (size_t rank = 0; rank < all.size(); ++rank) {
      std::memcpy(&length, all[rank].append(parts, rank * bytes, bytes).data(), sizeof length);
      longest = max(longest, sizeof length + length);
    }
  }
  for (std::string& message : all) {
    std::memcpy(&length, message.data(), sizeof length);
    message = message.substr(sizeof length, length);
  }
  return all;
}

void Ranks::all_or_none(const std::function<void()>& work) const {
  if (!link_) return work();
  try {
    work();
  } catch (const Error& error) {
    gather(complaint_of(error.what(), dynamic_cast<const DeviceError*>(&error) != nullptr));
    throw;
  } catch (...) {
    gather(complaint_of("it was interrupted, or is out of memory"));
    throw;
  }
  const std::vector<Complaint> complaints = gather(Complaint{});
  for (size_t rank = 0; rank < complaints.size(); ++rank) {
    const auto& [text, of_device] = complaints[rank];
    if (of_device) fail_device("on rank {}: {}", rank, text.data());
    EX_CHECK(text[0] == 0, "on rank {}: {}", rank, text.data());
  }
}

int64_t Ranks::all_min(int64_t value) const { return link_ ? std::ranges::min(gather(value)) : value; }

void Ranks::open_mailboxes(const std::optional<Mailbox::Shape>& shape) const {
  if (!link_) return;
  const auto wanted = gather(shape);
  const auto other = std::ranges::find_if(wanted, [&](const auto& each) { return each != shape; });
  EX_CHECK(other == wanted.end(), "rank {} has another backend, width, top_k or own_tokens than rank {}",
           other - wanted.begin(), link_->collective->rank);
  if (!shape) return;
  auto& opened = link_->collective->mailboxes_;
  auto found = std::ranges::find(opened, *shape, &Mailboxes::shape);
  if (found == opened.end()) {
    std::shared_ptr<Mailboxes> fresh;
    all_or_none([&] { fresh = std::make_shared<Mailboxes>(*link_->collective, *shape); });
    const std::vector<Mailboxes::Address> addresses = gather(fresh->address());
    all_or_none([&] { fresh->open(addresses); });
    found = opened.insert(opened.end(), fresh);
  }
  link_->mailboxes = *found;
  link_->layer = (*found)->next_layer();
}

}  // namespace expertly
