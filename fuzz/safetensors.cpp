// The input is a header, an index of shards, or a whole file. A small MoE block is then loaded from it.
#include "checkpoint/safetensors.h"

#include "expertly/moe.h"
#include "harness.h"

namespace expertly::fuzz {
namespace {

constexpr const char* kConfig = R"({"model_type": "deepseek_v4", "num_hidden_layers": 2, "num_hash_layers": 1,
  "hidden_size": 32, "moe_intermediate_size": 32, "n_routed_experts": 2, "num_experts_per_tok": 1})";
constexpr const char* kShard = R"({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}})";

std::string file_with(std::string_view header) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size).append(header).append(32768, 0);
}

}  // namespace

void run(std::string_view input) {
  const Folder folder;
  if (mentions(input, "weight_map")) {
    folder.write("model.safetensors.index.json", input);
    for (const char* shard : {"1.safetensors", "2.safetensors"}) folder.write(shard, file_with(kShard));
  } else {
    folder.write("model.safetensors", input.starts_with('{') ? file_with(input) : std::string(input));
  }

  for (const Incoming& tensor : read_checkpoint(folder.path)) {
    promise(tensor.tensor.contiguous() && tensor.tensor.size() >= 0, "a shape is possible");
    promise(tensor.tensor.dtype == DType::other || tensor.offset + tensor.bytes() <= tensor.file->size(),
            "a tensor lies inside its file");
  }
  folder.write("config.json", kConfig);
  load_moe(folder.path, mentions(input, "layers.0") ? 0 : 1, {.device = "cpu"});
}

}  // namespace expertly::fuzz
