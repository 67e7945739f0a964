"""What the tests of video share."""

import torch
from tiny import RECIPES
from transformers.video_utils import VideoMetadata

VIDEO_FAMILIES = [name for name, recipe in RECIPES.items() if recipe.video]


def own_video_inputs(processor, frames, fps=2):
    """The processor's result for a question about these frames, of which it takes all."""
    count = len(frames)
    metadata = VideoMetadata(count, fps, duration=count / fps, frames_indices=list(range(count)))
    return own_inputs(processor, None, frames, metadata)[1]


def own_inputs(processor, video, frames, metadata, image=None):
    """Messages that hold `video`, and the processor's result for the same frames and metadata."""
    parts = [{"type": "image", "image": image}] * (image is not None) + [{"type": "video", "video": video}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What happens?"}]}]
    bare = [
        {
            "role": "user",
            "content": [{k: v for k, v in p.items() if k in ("type", "text")} for p in messages[0]["content"]],
        }
    ]
    text = processor.apply_chat_template(bare, add_generation_prompt=True)
    images = None if image is None else [[image]]
    options = {"video_metadata": [metadata], "do_sample_frames": False, "return_tensors": "pt"}
    if "Omni" in type(processor).__name__:  # it does not read the rate of sampling from the metadata
        options["fps"] = len(frames) / metadata.total_num_frames * metadata.fps
    inputs = processor(text=[text], images=images, videos=[frames], **options)
    inputs.pop("video_metadata", None)
    if images and type(processor).__name__.startswith("Smol"):  # its frames replace the image's tiles
        tiles = processor.image_processor(images, return_tensors="pt")["pixel_values"]
        inputs["pixel_values"] = torch.cat([tiles, inputs["pixel_values"]], dim=1)
        del inputs["pixel_attention_mask"]
    if images and type(processor).__name__ in ("Glm4vProcessor", "Glm46VProcessor"):
        # Their models count a video's placeholders as the image's too, and fail. Each pair is placed as an image is.
        ((pairs, *grid),) = inputs.pop("video_grid_thw").tolist()
        inputs["image_grid_thw"] = torch.cat([inputs["image_grid_thw"], torch.tensor([[1, *grid]] * pairs)])
        inputs["pixel_values"] = torch.cat([inputs["pixel_values"], inputs.pop("pixel_values_videos")])
        inputs["mm_token_type_ids"] = inputs["mm_token_type_ids"].clamp(max=1)
    return messages, inputs
