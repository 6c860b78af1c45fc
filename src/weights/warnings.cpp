#include "weights/warnings.h"

#include <algorithm>

namespace expertly {

std::vector<std::string> router_warnings(const ModelSpec& spec, const SlotTable& table,
                                         std::span<const Incoming> tensors) {
  const auto is_correction_bias = [&](const Incoming& tensor) {
    const std::vector<Write> writes = table.plan(tensor);
    return !writes.empty() && table.slots()[writes[0].slot].module.ends_with("e_score_correction_bias");
  };
  if (!spec.expects_correction_bias || std::ranges::any_of(tensors, is_correction_bias)) return {};
  return {
      "the config's router uses e_score_correction_bias and the checkpoint has none; it is taken as zero"};
}

}  // namespace expertly
