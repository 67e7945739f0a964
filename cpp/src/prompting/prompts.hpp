// Expands a prompt by the manifest's layout, and stitches embeddings into the expanded prompt's ids.
#pragma once

#include "bundle/manifest.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

// A prompt's images and videos, in order.
using Shapes = std::vector<vb_media_shape>;

std::string placeholder_text(const Text& text, const vb_media_shape& media);
bool needs_special_tokens(const Text& text, const std::string& expanded);
std::string expand_prompt(const Text& text, const std::string& prompt, const Shapes& shapes);
// `shapes` replaces those in `arguments`.
void stitch(const Manifest& manifest, const vb_stitch_arguments& arguments, const Shapes& shapes);
// Fills `positions`, [axes, length]. `slots` has the place of each of the shapes' tokens.
void write_positions(const Text& text, const Shapes& shapes, const std::vector<size_t>& slots, size_t length,
                     int64_t* positions);
// Refuses a shape that no image or video could have.
void check_shape(const Text& text, const vb_media_shape& media);

}  // namespace vb
