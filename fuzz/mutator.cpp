// libFuzzer's entry points. Every input is JSON, which few changes of bytes survive, so most changes are
// made to its values instead.
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "harness.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace {

using Value = nlohmann::json;
using Random = std::minstd_rand;
using Path = Value::json_pointer;

constexpr int kMaxDepth = 40;

// Adds every path below `path`. False if there is a deeper one than printing's recursion should meet.
bool list_paths(const Value& value, const Path& path, int depth,
                std::vector<Path>& paths) {  // NOLINT(*-recursion)
  if (!value.is_structured()) return true;
  for (const auto& item : value.items()) {
    paths.push_back(path / item.key());
    if (depth > kMaxDepth || !list_paths(item.value(), path / item.key(), depth + 1, paths)) return false;
  }
  return true;
}

struct Document {
  Value root;
  std::vector<Path> paths;  // empty if only its bytes can be changed

  Document(const uint8_t* data, size_t size) : root(Value::parse(data, data + size, nullptr, false)) {
    if (!list_paths(root, Path(), 0, paths)) paths.clear();
  }
  const Path& any_path(Random& random) const { return paths[random() % paths.size()]; }
};

std::string mutated(std::string text) {
  const size_t size = text.size();
  text.resize(size + 32);
  text.resize(LLVMFuzzerMutate(reinterpret_cast<uint8_t*>(text.data()), size, text.size()));
  return text;
}

Value mutated(const Value& value, Random& random) {
  static const Value odd =
      Value::parse(R"([null, true, false, "", [], {}, [0], [1, 1], -1, 0, 1, 2, 3, 8, 128,
    0.5, -0.0, 1e-300, 1e-40, 3e38, -3e38, 1e300, 65536, 16777216, 2147483647, 2147483648, 4294967296,
    4611686018427387904, 9223372036854775807, -9223372036854775808, 18446744073709551615])");
  const Value& any_odd = odd[random() % odd.size()];
  if (random() % 3 == 0) return any_odd;
  if (value.is_boolean()) return !value.get<bool>();
  if (value.is_string()) return mutated(value.get<std::string>());
  if (value.is_number_integer()) {
    const auto number = value.get<uint64_t>();
    return static_cast<int64_t>(std::array{number + 1, number - 1, number * 2, number / 2}.at(random() % 4));
  }
  if (!value.is_array() || value.empty()) return any_odd;
  Value longer = value;
  longer.push_back(random() % 2 ? any_odd : value.front());
  std::shuffle(longer.begin(), longer.end(), random);
  return longer;
}

void change(Document& document, Random& random) {
  const Path path = document.any_path(random);
  Value& parent = document.root[path.parent_pointer()];
  const Value old = document.root[path];
  switch (random() % 8) {
    case 0: document.root.patch_inplace({{{"op", "remove"}, {"path", path.to_string()}}}); break;
    case 1: document.root[path] = Value(document.root[document.any_path(random)]); break;
    case 2:
      if (parent.is_object() && random() % 2) parent.erase(path.back());
      if (parent.is_object()) parent[mutated(path.back())] = old;
      break;
    default: document.root[path] = mutated(old, random);
  }
}

// Gives a safetensors header the offsets that suit its shapes, so that new shapes reach the loader.
void repack(Value& header) {
  uint64_t end = 0;
  for (Value& entry : header) {
    if (!entry.contains("data_offsets") || !entry.contains("shape") || !entry.contains("dtype")) continue;
    const std::string dtype = entry["dtype"].dump(-1, ' ', false, Value::error_handler_t::ignore);
    uint64_t bytes = dtype.ends_with("64\"")   ? 8
                     : dtype.ends_with("32\"") ? 4
                     : dtype.ends_with("16\"") ? 2
                                               : 1;
    for (const Value& size : entry["shape"]) bytes *= size.is_number_integer() ? size.get<uint64_t>() : 1;
    entry["data_offsets"] = {end, end + bytes};
    end += bytes;
  }
}

// 0 if it does not fit.
size_t print(const Value& value, uint8_t* to, size_t most) {
  const std::string text = value.dump(-1, ' ', false, Value::error_handler_t::ignore);
  if (text.size() > most) return 0;
  std::ranges::copy(text, to);
  return text.size();
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  Random random(seed);
  if (random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  Document document(data, size);
  if (document.paths.empty()) return LLVMFuzzerMutate(data, size, most);
  change(document, random);
  if (random() % 4 != 0) repack(document.root);
  return print(document.root, data, most);
}

// One of the second input's values, at the same place in the first.
extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size, const uint8_t* second,
                                            size_t second_size, uint8_t* to, size_t most, unsigned seed) {
  Random random(seed);
  Document taker(first, first_size);
  const Document giver(second, second_size);
  if (taker.paths.empty() || giver.paths.empty()) return 0;
  const Path& path = giver.any_path(random);
  if (path.parent_pointer() != Path() && std::ranges::count(taker.paths, path.parent_pointer()) == 0)
    return 0;
  Value& parent = taker.root[path.parent_pointer()];
  if (!parent.is_object()) return 0;
  parent[path.back()] = giver.root[path];
  repack(taker.root);
  return print(taker.root, to, most);
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    expertly::fuzz::run({reinterpret_cast<const char*>(data), size});
  } catch (const expertly::Error& error) {
    expertly::fuzz::promise(std::strlen(error.what()) > 0, "an error says something");
  }
  return 0;
}
