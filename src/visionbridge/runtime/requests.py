"""An image request: one image, the options that it is encoded with, and the plan that follows from both."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast, get_args

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import BudgetError, VisionBridgeError, shortened
from visionbridge.geometry import Geometry, Rule, plan_image
from visionbridge.geometry.bounds import pixels_made
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.postprocess.ordering import count_embeddings
from visionbridge.runtime.postprocess.reduction import Reduction, plan_reduction, why_unsound

ReductionName = Literal["resize", "average", "max", "select"]
_LOW_DETAIL_TOKENS = 256
_HOST_PIXEL_BYTES = 4  # as Pillow stores RGB


@dataclass(frozen=True)
class Options:
    """All that an image's embeddings depend on beside the image, and so part of its key in the cache."""

    max_tokens: int | None = None
    reduction: str = "resize"
    instruction: tuple[int, ...] | None = None
    """The token ids of the question, for a tower that reads it."""
    accompanied: bool = False
    """The image shares its prompt with others."""
    prompt: str | None = None
    """The text of `instruction`."""
    frame_plan: PreprocessingPlan | None = field(default=None, repr=False)
    """For a frame of a video, whose plan is made once for the whole clip."""

    def checked(self, manifest: Manifest) -> "Options":
        parse_reduction(self.reduction)
        if self.max_tokens is not None and (not hasattr(self.max_tokens, "__index__") or self.max_tokens < 1):
            raise VisionBridgeError(f"max_tokens must be a whole number of at least 1, not {self.max_tokens!r}.")
        if self.reduction != "resize" and self.max_tokens is None:
            raise VisionBridgeError(f"The reduction {self.reduction!r} needs max_tokens.")
        if self.reduction != "resize" and (cause := why_unsound(manifest, self.reduction)):
            raise VisionBridgeError(f"This model's embeddings cannot be reduced by {self.reduction!r}: {cause}.")
        return self

    def plan(self, manifest: Manifest, width: int, height: int) -> PreprocessingPlan:
        if self.frame_plan is not None:
            return self.frame_plan
        rule: Rule = geometry_of(manifest)
        if self.accompanied:
            rule = rule.among_others()
        plan = plan_image(rule, width, height)
        if self.max_tokens is None or self.reduction != "resize":
            self.reduced(manifest, plan)  # so that a budget that cannot be met is known before the work is done
            return plan
        smaller = rule.smaller(width, height, self.max_tokens)
        while (count := count_embeddings(manifest, plan)) > self.max_tokens:
            if (next_rule := next(smaller, None)) is None:
                others = [name for name in get_args(ReductionName)[1:] if not why_unsound(manifest, name)]
                raise BudgetError(
                    f"At its smallest, a {width} x {height} image has {count} tokens in this model, and max_tokens is "
                    f"{self.max_tokens}. Raise it{' or choose a reduction: ' * bool(others)}{', '.join(others)}."
                )
            plan = plan_image(next_rule, width, height)
        return plan

    def reduced(self, manifest: Manifest, plan: PreprocessingPlan) -> Reduction | None:
        if self.frame_plan is not None and manifest.video and (side := manifest.video.pooled_side):
            return Reduction("bilinear", (side, side))
        if self.max_tokens is None or self.reduction == "resize" or count_embeddings(manifest, plan) <= self.max_tokens:
            return None
        return plan_reduction(manifest, plan, self.reduction, self.max_tokens)

    def count(self, manifest: Manifest, width: int, height: int) -> int:
        plan = self.plan(manifest, width, height)
        reduction = self.reduced(manifest, plan)
        return count_embeddings(manifest, plan, reduction.shape if reduction else None)


def parse_reduction(name: str) -> ReductionName:
    if name not in get_args(ReductionName):
        known = ", ".join(get_args(ReductionName))
        raise VisionBridgeError(f"Unknown reduction {shortened(name)}. Choose from: {known}.")
    return cast(ReductionName, name)


def geometry_of(manifest: Manifest) -> Geometry:
    if manifest.geometry is None:
        raise VisionBridgeError("This bundle is a projector alone, and takes no images. Call `Encoder.project`.")
    return manifest.geometry


@dataclass(frozen=True, eq=False)
class ImageRequest:
    """One image to encode. Its `key` identifies the result in the cache."""

    source: ImageSource
    manifest: Manifest
    options: Options = Options()
    _plans: dict[tuple[int, int], PreprocessingPlan] = field(default_factory=dict, repr=False)

    @cached_property
    def key(self) -> tuple[bytes, Options]:
        return self.source.key(), self.options

    def plan(self, width: int, height: int) -> PreprocessingPlan:
        try:
            if (width, height) not in self._plans:
                self._plans[width, height] = self.options.plan(self.manifest, width, height)
            return self._plans[width, height]
        except VisionBridgeError as error:
            raise type(error)(f"Cannot encode {self.source.name}. {error}") from error

    def at_low_detail(self) -> "ImageRequest":
        """With a small budget or, if the model has no resolution that meets it, with the model's smallest."""
        rule, size, budget = geometry_of(self.manifest), self.source.header().size, _LOW_DETAIL_TOKENS
        for width, height in size, size[::-1]:  # the header's size is before any EXIF rotation
            smallest = [rule, *rule.smaller(width, height, _LOW_DETAIL_TOKENS)][-1]
            with suppress(VisionBridgeError):
                budget = max(budget, count_embeddings(self.manifest, plan_image(smallest, width, height)))
        options = replace(self.options, max_tokens=min(budget, self.options.max_tokens or budget))
        return ImageRequest(self.source, self.manifest, options)

    def tokens(self) -> int:
        """How many embeddings the tower will give, from the image's header. EXIF rotation may change it a little."""
        return count_embeddings(self.manifest, self.plan(*self.source.header().size))

    tower_tokens = tokens

    def preparing_bytes(self) -> int:
        """About the most memory that decoding, resizing and tiling take, from the image's header."""
        header = self.source.header()
        try:
            plan = self.plan(*header.size)
        except VisionBridgeError:  # only the upright image's plan decides that
            return header.memory
        return preparing_bytes(plan, header.size, header.memory)


def preparing_bytes(plan: PreprocessingPlan, size: tuple[int, int], decoding: int) -> int:
    return decoding + _HOST_PIXEL_BYTES * pixels_made(plan, *size) + 2 * math.prod(plan.shape)
