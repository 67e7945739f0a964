// Expands a prompt by the manifest's layout, and stitches embeddings into the expanded prompt's ids.
#pragma once

#include "bundle/manifest.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

std::string placeholder_text(const Text& text, const vb_shape& shape);
bool needs_special_tokens(const Text& text, const std::string& expanded);
std::string expand_prompt(const Text& text, const std::string& prompt, const vb_shape* shapes, size_t count);
void stitch(const Manifest& manifest, const vb_stitch_arguments& arguments);
// Refuses a shape that no image could have.
void check_shape(const vb_shape& shape);

}  // namespace vb
