"""The training loop. A step's captions follow from its number alone, so a resumed run equals an unbroken one."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import nn
from transformers import get_cosine_schedule_with_warmup

from visionbridge.align.captions import Caption
from visionbridge.align.features import Features
from visionbridge.align.objective import Objective, Scaled
from visionbridge.align.settings import Result, Settings
from visionbridge.bundle.writing import replacing
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log, task

Example = tuple[int, Caption]
"""An image's index among the features, and a caption of it."""
_SAVE_SECONDS, _REPORTS, _WARM_UP = 20, 8, 0.05


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


@dataclass
class Trainer:
    accelerator: Accelerator
    model: Scaled
    objective: Objective
    features: Features
    settings: Settings
    state_file: Path

    def train(self, examples: Sequence[Example], held_out: Sequence[Example]) -> Result:
        settings, accelerator = self.settings, self.accelerator
        steps = math.ceil(settings.epochs * len(examples) / (settings.batch * accelerator.num_processes))
        optimizer = torch.optim.AdamW(
            self.model.to(accelerator.device).parameters(), settings.learning_rate, weight_decay=0
        )
        schedule = get_cosine_schedule_with_warmup(optimizer, int(steps * _WARM_UP), steps)
        parts: dict[str, Any] = {"model": self.model, "optimizer": optimizer, "schedule": schedule}
        if self.state_file.exists():
            state = torch.load(self.state_file, "cpu", weights_only=True)
            for name, part in parts.items():
                part.load_state_dict(state[name])
            log.info("Resuming at step %d of %d", state["step"], steps)
        else:
            state = {"step": 0, "first_loss": self.loss(held_out)}
        model, stepper = accelerator.prepare(self.model, optimizer)

        saved = time.monotonic()
        with task("Training", steps - state["step"]) as advance:
            for step in range(state["step"], steps):
                loss = self._step(model, stepper, self._batch(examples, step))
                schedule.step()
                advance(1)
                if report := (step + 1) % -(-steps // _REPORTS) == 0 and step + 1 < steps:
                    log.info("Step %d of %d: loss %.3f, held out %.3f", step + 1, steps, loss, self.loss(held_out))
                if accelerator.is_main_process and (report or time.monotonic() - saved > _SAVE_SECONDS):
                    state |= {"step": step + 1} | {name: part.state_dict() for name, part in parts.items()}
                    with replacing(self.state_file) as partial:
                        torch.save(state, partial)
                    saved = time.monotonic()
        return Result(state["first_loss"], self.loss(held_out), self.loss(_with_other_images(held_out)))

    def _batch(self, examples: Sequence[Example], step: int) -> list[Example]:
        start = (step * self.accelerator.num_processes + self.accelerator.process_index) * self.settings.batch
        places = (divmod(place, len(examples)) for place in range(start, start + self.settings.batch))
        return [examples[_order(self.settings.seed, epoch, len(examples))[index]] for epoch, index in places]

    def _summed(self, model: nn.Module, batch: Sequence[Example]) -> tuple[torch.Tensor, int]:
        features = self.features.of([index for index, _ in batch]).to(self.accelerator.device)
        return self.objective(model(features), [caption for _, caption in batch])

    def _step(self, model: nn.Module, optimizer: torch.optim.Optimizer, batch: Sequence[Example]) -> float:
        total, tokens = self._summed(model, batch)
        loss = total / tokens
        if not loss.isfinite():
            raise VisionBridgeError("The loss is not finite. Lower --learning-rate, and start again with --force.")
        if loss.requires_grad:
            self.accelerator.backward(loss)
        if not loss.requires_grad or self.accelerator.clip_grad_norm_(model.parameters(), 1.0) == 0:
            raise VisionBridgeError("No gradient reaches the projector: the LLM's answers do not depend on its output.")
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def loss(self, examples: Sequence[Example]) -> float:
        own = examples[self.accelerator.process_index :: self.accelerator.num_processes]
        sums = torch.zeros(2, device=self.accelerator.device)
        for start in range(0, len(own), self.settings.batch):
            total, tokens = self._summed(self.model, own[start : start + self.settings.batch])
            sums += torch.stack([total, total.new_tensor(tokens)])
        total, count = self.accelerator.reduce(sums, "sum")
        return float(total / count)


def _with_other_images(examples: Sequence[Example]) -> list[Example]:
    """Give each caption the next image, which is a random one since `examples` are already shuffled."""
    images = list(dict.fromkeys(index for index, _ in examples))
    other = dict(zip(images, images[1:] + images[:1], strict=True))
    return [(other[index], caption) for index, caption in examples]
