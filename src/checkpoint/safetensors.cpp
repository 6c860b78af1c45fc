#include "checkpoint/safetensors.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

#include "checkpoint/gptq.h"
#include "checkpoint/json.h"
#include "core/check.h"

namespace expertly {
namespace {

constexpr const char* kSingle = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";

DType parse_dtype(const std::string& name) {
  static const std::map<std::string, DType> known = {
      {"F32", DType::f32},      {"F16", DType::f16},      {"BF16", DType::bf16},
      {"F8_E4M3", DType::e4m3}, {"F8_E8M0", DType::e8m0}, {"U8", DType::u8},
      {"I8", DType::i8},        {"I32", DType::i32},      {"I64", DType::i64}};
  const auto found = known.find(name);
  return found == known.end() ? DType::other : found->second;
}

Incoming read_entry(const std::shared_ptr<const File>& file, size_t data_start, const std::string& name,
                    const Json& entry) {
  Incoming incoming{name, {nullptr, parse_dtype(entry.text("dtype")), entry.integers("shape")}, file};
  const Shape& shape = incoming.tensor.shape;
  const std::vector<int64_t> range = entry.integers("data_offsets");
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0])
    entry.reject("data_offsets", "a start and an end");
  EX_CHECK(static_cast<size_t>(range[1]) <= file->size() - data_start,
           "{} is truncated or damaged: tensor {} ends at byte {}, outside the file's {}", file->name(), name,
           data_start + range[1], file->size());

  if (!has_possible_shape(incoming.tensor)) entry.reject("shape", "a possible shape");
  const auto bytes = static_cast<int64_t>(incoming.bytes());
  EX_CHECK(incoming.tensor.dtype == DType::other || bytes == range[1] - range[0],
           "{}: tensor {} of shape {} needs {} bytes, and its offsets give it {}", file->name(), name, shape,
           bytes, range[1] - range[0]);
  incoming.offset = data_start + range[0];
  adopt_gptq(incoming);
  return incoming;
}

}  // namespace

std::vector<Incoming> read_safetensors(const std::filesystem::path& path) {
  const auto file = std::make_shared<const File>(path);
  uint64_t header_bytes = 0;
  file->read(0, sizeof header_bytes, &header_bytes);
  EX_CHECK(std::string_view(reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes) != "version ",
           "{} is a Git LFS pointer, not the weights: run `git lfs pull`", file->name());
  EX_CHECK(header_bytes <= std::min(Json::kMaxBytes, file->size() - sizeof header_bytes),
           "{} is truncated or is not a safetensors file: it has {} bytes and claims a header of {} (the "
           "limit is {})",
           file->name(), file->size(), header_bytes, Json::kMaxBytes);
  std::string text(header_bytes, 0);
  file->read(sizeof header_bytes, text.size(), text.data());
  const Json header = Json::parse(text, "the header of " + file->name());

  std::vector<Incoming> tensors;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__")
      tensors.push_back(read_entry(file, sizeof header_bytes + header_bytes, name, header.object(name)));
  }
  std::ranges::sort(tensors, {},
                    [](const Incoming& tensor) { return std::pair(tensor.offset, tensor.bytes()); });
  for (size_t i = 1; i < tensors.size(); ++i) {
    EX_CHECK(tensors[i - 1].offset + tensors[i - 1].bytes() <= tensors[i].offset,
             "{}: tensors {} and {} overlap", file->name(), tensors[i - 1].name, tensors[i].name);
  }
  return tensors;
}

bool has_checkpoint(const std::filesystem::path& folder) {
  return is_listed(folder / kIndex) || is_listed(folder / kSingle);
}

std::vector<Incoming> read_checkpoint(const std::filesystem::path& folder,
                                      const std::function<bool(const std::string&)>& needed) {
  EX_CHECK(has_checkpoint(folder),
           "{} has neither {} nor {}; only safetensors weights are read. For GGUF, load the release that it "
           "was made from; for .bin, save the model again with transformers",
           folder.string(), kSingle, kIndex);
  if (!is_listed(folder / kIndex)) return read_safetensors(folder / kSingle);

  const Json shard_of = Json::read(folder / kIndex).object("weight_map");
  std::vector<std::string> listed = shard_of.keys();
  // Saving one file over a sharded checkpoint leaves the old index behind.
  const auto in_single = [&](const std::string& name) { return shard_of.text(name) == kSingle; };
  if (is_listed(folder / kSingle) && std::ranges::none_of(listed, in_single))
    return read_safetensors(folder / kSingle);
  if (needed) std::erase_if(listed, std::not_fn(needed));
  std::set<std::string> shards;
  for (const std::string& name : listed) {
    const std::string shard = shard_of.text(name);
    if (shard.starts_with('/') || shard.find("..") != std::string::npos)
      shard_of.reject(name, "a file inside the folder");
    shards.insert(shard);
  }

  std::vector<Incoming> tensors;
  std::unordered_map<std::string, std::string> found_in;
  for (const std::string& shard : shards) {
    for (Incoming& tensor : read_safetensors(folder / shard)) {
      const auto [first, unique] = found_in.emplace(tensor.name, shard);
      EX_CHECK(unique, "tensor {} is in both {} and {}", tensor.name, first->second, shard);
      tensors.push_back(std::move(tensor));
    }
  }
  for (const std::string& name : listed) {
    EX_CHECK(found_in.contains(name), "tensor {} is missing: {} lists it in {}", name, kIndex,
             (folder / shard_of.text(name)).string());
  }
  return tensors;
}

}  // namespace expertly
