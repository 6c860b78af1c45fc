// Rotary frequencies, with the scalings that stretch a model's context.
#pragma once

#include "config/model_spec.h"

namespace expertly {

// The config's section on them, under either of its names. Empty if there is none.
Json rope_parameters(const Json& config);

// Its part for full_attention or sliding_attention, in a family that has one for each.
Json rope_parameters(const Json& config, const char* layer_type);

// From that section, or else from the config itself.
double rope_theta(const Json& config, double fallback);

// `rope` is such a section, and `width` the number of a head's elements that rotate.
RopeSpec read_rope(const Json& config, const Json& rope, int width, double theta);

// What MLA's softmax scale is multiplied by.
double yarn_softmax_gain(const Json& config);

}  // namespace expertly
