"""The one training loop, for classifiers and detectors alike."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from wsod_ray.methods.device import autocast, compute_dtype

WARM_UP_SHARE = 0.1
MAX_GRADIENT_NORM = 5.0


class Trainer:
    """Runs AdamW on a cosine schedule. A subclass can watch the steps, and checkpoint them."""

    def __init__(self, device: torch.device, precision: str = "auto") -> None:
        self.device = device
        self.precision = precision
        self.dtype = compute_dtype(device, precision)

    def fit(
        self,
        stage: str,
        network: nn.Module,
        batch_loss: Callable[[], Tensor],
        steps: int,
        rate: float,
        weight_decay: float = 0.01,
    ) -> None:
        """Minimise `batch_loss`, which draws a fresh batch on each call. Leaves `network` in eval mode."""
        weights = [weight for weight in network.parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(weights, rate, weight_decay=weight_decay, fused=True)
        network.train()
        for step in range(steps):
            warm_up = min(1.0, (step + 1) / (WARM_UP_SHARE * steps))
            optimiser.param_groups[0]["lr"] = rate * warm_up * (1 + math.cos(math.pi * step / steps)) / 2
            with autocast(self.device, self.precision):
                loss = batch_loss()
            optimiser.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM, foreach=True)
            optimiser.step()
            self.advanced(stage, step + 1, steps)
        network.eval()

    def advanced(self, stage: str, done: int, total: int, unit: str = "steps") -> None:
        """Called after every step of any long stage."""
