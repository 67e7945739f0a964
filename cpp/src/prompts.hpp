// The manifest's prompt layouts, and what follows from expanded ids.
#pragma once

#include "manifest.hpp"
#include "visionbridge/visionbridge.h"

namespace vb {

std::string placeholder_text(const Text& text, const vb_shape& shape);
bool needs_special_tokens(const Text& text, const std::string& expanded);
std::string expand_prompt(const Text& text, const std::string& prompt, const vb_shape* shapes, size_t count);
void stitch(const Manifest& manifest, const vb_stitch_arguments& arguments);
// Refuses one that no image could have.
void check_shape(const vb_shape& shape);

}  // namespace vb
