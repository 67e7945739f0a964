"""pi0's and pi0.5's actions, from a bundle's embeddings of the cameras. The model's own tower is never loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from visionbridge.bundle.folder import PathLike
from visionbridge.checkpoints.wrappers import POLICIES, require_policies
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.integrations.loading import load_with_processor
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.features import flatten

__all__ = ["Policy"]
Cameras = Sequence[Sequence[ImageFeatures]]
"""For each robot of a batch, its cameras in the order that the model was trained with."""


class Policy:
    """Gives a robot's next actions.

    Args:
        encoder: An `Encoder` or a `Bridge`, of a pi0 or pi0.5 bundle.
        model: The hub id or folder of the bundle's source, if the bundle cannot find it.
        processor: A loaded processor, in place of the source's. It words the task and normalises the state.
        dtype, device, adapter: As in `load_llm`.

    Raises:
        VisionBridgeError: The bundle is of another kind of model, or its source cannot be loaded.
    """

    def __init__(
        self,
        encoder: Bridge,
        model: PathLike | None = None,
        processor: Any = None,
        dtype: Any = None,
        device: str | None = None,
        adapter: PathLike | None = None,
    ) -> None:
        if (family := encoder.manifest.source.family) not in POLICIES:
            raise VisionBridgeError(f"A {family} model gives no actions, as pi0 and pi0.5 do.")
        require_policies()
        self._encoder = encoder
        self._model, self.processor = load_with_processor(encoder, model, processor, dtype, device, adapter)
        # `sample_actions` takes no embeddings, so they go in as its pixels, and this step passes them on.
        self._model.base_model.embed_prefix = lambda input_ids, pixel_values, *_, **__: pixel_values

    @torch.no_grad()
    def actions(
        self,
        cameras: Cameras,
        tasks: Sequence[str],
        state: ArrayLike,
        mask: Any = None,
        noise: Tensor | None = None,
        steps: int | None = None,
    ) -> Tensor:
        """Denoise one chunk of actions for each robot.

        Args:
            cameras: What `encode` gave for a list of each robot's images. Robots may differ in their number.
            tasks: Each robot's instruction.
            state: `[robots, joints]`, as measured. The processor normalises it with its statistics.
            mask: `[robots, cameras]`, false for a camera to leave out.
            noise: `[robots, chunk_size, max_action_dim]`, to start from. By default, torch draws it.
            steps: The number of denoising steps, in place of the config's.

        Returns:
            `[robots, chunk_size, max_action_dim]`, normalised and padded as the model gives them.

        Raises:
            VisionBridgeError: The arguments differ in their number of robots, a robot has no camera, the state does
                not suit the processor, or another tower made the embeddings.
        """
        model, shown = self._model, _unmasked(cameras, mask)
        inputs = self._read(tasks, state, len(shown))
        shape = len(shown), model.config.chunk_size, model.config.max_action_dim
        if noise is not None and tuple(noise.shape) != shape:
            raise VisionBridgeError(f"The noise must have the shape {list(shape)}, not {list(noise.shape)}.")
        if steps is not None and steps < 1:
            raise VisionBridgeError(f"steps must be 1 or more, not {steps}.")
        rows = []
        for images, ids, is_real in zip(shown, inputs["input_ids"], inputs["attention_mask"], strict=True):
            room = torch.full([sum(len(image.embeddings) for image in images)], self._encoder.text.placeholder_id)
            rows.append(torch.cat([room, ids[is_real.bool()][self.processor.image_seq_length :]]))
        ids = pad_sequence(rows, batch_first=True, padding_value=self._encoder.text.pad_id).to(model.device)
        embeddings = self._encoder.stitch(ids, shown, model.get_input_embeddings())
        return model.sample_actions(
            input_ids=ids,
            pixel_values=embeddings,
            attention_mask=pad_sequence(list(map(torch.ones_like, rows)), batch_first=True).to(model.device),
            noise=None if noise is None else noise.to(embeddings),
            num_steps=steps,
            **({"state": inputs["state"].to(embeddings)} if "state" in inputs else {}),  # pi0.5's is in its prompt
        )

    def _read(self, tasks: Sequence[str], state: ArrayLike, robots: int) -> Any:
        """The processor's result. It insists on an image, so each robot is given a blank one."""
        if isinstance(tasks, str) or len(tasks) != robots:
            raise VisionBridgeError(f"There are cameras for {robots} robots, so tasks must be a list of {robots}.")
        try:
            values = torch.as_tensor(state, dtype=torch.float32, device="cpu")
            if values.ndim != 2 or len(values) != robots or not values.isfinite().all():
                raise ValueError(f"it must be finite numbers of the shape [{robots}, joints]")
            # The processor would broadcast a single joint over its statistics.
            known = getattr(self.processor, "state_q01", None) or getattr(self.processor, "state_mean", None)
            if known is not None and values.shape[1] != len(known):
                raise ValueError(f"it has {values.shape[1]} joints, and the processor's statistics have {len(known)}")
            blank = [[Image.new("RGB", (8, 8))]] * robots
            inputs = self.processor(images=blank, text=list(tasks), state=values, padding=True, return_tensors="pt")
        except (ValueError, TypeError, RuntimeError) as error:
            raise VisionBridgeError(f"The state cannot be used: {summary(error)}") from error
        return inputs


def _unmasked(cameras: Cameras, mask: Any) -> list[list[ImageFeatures]]:
    """A masked camera has no tokens in the prompt."""
    if (groups := flatten(cameras)[1]) is None:
        raise VisionBridgeError("Give one list of cameras for each robot, as `encode` does for a list of lists.")
    if mask is not None:
        try:
            pairs = zip(groups, mask, strict=True)
            groups = [[camera for camera, is_on in zip(*pair, strict=True) if is_on] for pair in pairs]
        except (TypeError, ValueError) as error:
            raise VisionBridgeError("The mask needs a row for each robot, with one flag for each camera.") from error
    if not all(groups):
        raise VisionBridgeError("Each robot needs a camera that is not masked.")
    return groups
