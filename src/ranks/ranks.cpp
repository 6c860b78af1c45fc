#include "ranks/ranks.h"

#include <algorithm>
#include <array>

#include "core/check.h"

namespace expertly {
namespace {

// Up to this many elements, one exchange beats two that move fewer bytes.
constexpr int64_t kShortSum = 1 << 16;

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

Ranks::Ranks(std::shared_ptr<Collective> collective, Device device, const Backend& backend) {
  if (!collective) return;
  const int size = collective->size;
  EX_CHECK(collective->rank >= 0 && collective->rank < size, "there is no rank {} among {}", collective->rank,
           size);
  EX_CHECK(collective->device == device, "the device is {}, and the collective joined from {}", device.name(),
           collective->device.name());
  if (size == 1) return;
  const Runtime& runtime = Runtime::of(device);
  const Handle entered = runtime.enter();
  link_ = std::make_shared<Link>(Link{std::move(collective), &backend, runtime.create_stream(),
                                      Memory(device, sizeof(Complaint) * (size + 1))});
}

void Ranks::all_reduce(Program& program, bf16* y, int64_t count, int parts) const {
  if (parts == 1) return;
  const Program::Scope scope(program);
  // Enough for any smaller count too, which may be gathered whole.
  const int64_t gathered = size() * min(count, max<int64_t>(kShortSum, 8 * size()));
  bf16* received = program.buffers().take<bf16>(max(gathered, count + count / size()));
  const auto exchange = [&](auto call, const bf16* from, bf16* to, int64_t each) {
    program.add(HostOp{[=, collective = link_->collective.get()](Stream stream) {
      (collective->*call)(from, to, sizeof(bf16) * each, stream);
    }});
  };

  // Each rank sums one piece of a long array, and hands it round.
  const int64_t piece = count > kShortSum ? count / size() / 8 * 8 : 0;
  if (piece > 0) {
    bf16* summed = received + piece * size();
    exchange(&Collective::all_to_all, y, received, piece);
    program.add(SumRows{received, parts, piece, summed});
    exchange(&Collective::all_gather, summed, y, piece);
  }
  // Every rank sums all of what is left.
  if (const int64_t left = count - piece * size(); left > 0) {
    exchange(&Collective::all_gather, y + count - left, received, left);
    program.add(SumRows{received, parts, left, y + count - left});
  }
}

void Ranks::require_peers() const {
  if (const std::string reason = failure(); !reason.empty()) throw DeviceError(reason);
}

template <class Note>
std::vector<Note> Ranks::gather(const Note& own) const {
  static_assert(sizeof(Note) <= sizeof(Complaint));
  const Runtime& runtime = Runtime::of(link_->collective->device);
  const Handle entered = runtime.enter();
  auto* notes = reinterpret_cast<Note*>(link_->notes.data());
  const Stream stream = link_->stream.get();
  std::vector<Note> all(size());
  runtime.copy(notes + size(), &own, sizeof own, stream);
  link_->collective->all_gather(notes + size(), notes, sizeof own, stream);
  runtime.copy(all.data(), notes, sizeof own * size(), stream);
  runtime.synchronize(stream);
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
  for (int rank = 0; rank < size(); ++rank) {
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
           other - wanted.begin(), rank());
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
  link_->mailboxes = found->get();
  link_->layer = (*found)->next_layer();
}

}  // namespace expertly
