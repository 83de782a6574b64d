"""The batches that attention is timed on."""

import random
from dataclasses import dataclass, replace

import torch

HEADS = 4


@dataclass(frozen=True)
class Shape:
    batch: int
    longest: int
    width: int
    lengths: str  # "full": within a tenth of the longest; "even": any up to it; "skewed": a power law.
    window: int | None = None
    targets: int = 0

    def __str__(self):
        marks = f" window {self.window}" * bool(self.window) + f" targets {self.targets}" * bool(self.targets)
        return f"{self.batch} {self.lengths} to {self.longest} x{self.width}{marks}"

    def for_cpu(self):
        batch = 32 if self.lengths == "skewed" else max(self.batch // 128, 4)
        return replace(self, batch=batch, longest=min(self.longest, 512))

    def draw_lengths(self):
        if self.lengths == "skewed":
            by_rank = self.longest / 48 * self.batch / (torch.arange(self.batch) + 0.5)
            return by_rank.clamp(max=self.longest).long()[torch.randperm(self.batch)]
        bounds = (int(0.9 * self.longest), self.longest) if self.lengths == "full" else (1, self.longest + 1)
        return torch.randint(*bounds, (self.batch,))

    def inputs(self, device):
        """q, k, v, the result's gradient, the offsets, and opspack's keywords. All are causal."""
        torch.manual_seed(0)
        lengths, dtype = self.draw_lengths(), torch.bfloat16 if device == "cuda" else torch.float32
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().to(device)
        *heads, grad = torch.randn(4, int(lengths.sum()), HEADS, self.width, dtype=dtype, device=device)
        targets = (lengths // 2).clamp(max=self.targets).to(device) if self.targets else None
        keywords = {"max_length": self.longest, "window": self.window, "num_targets": targets}
        return *(x.requires_grad_() for x in heads), grad, offsets, keywords


STANDARD = {
    "uniform": Shape(512, 2048, 128, "full"),
    "skewed": Shape(128, 8192, 128, "skewed"),
    "short": Shape(8192, 64, 64, "even"),
}


def seeded(seed):
    """A shape with over 100,000 rows."""
    draw = random.Random(seed)
    longest, lengths = draw.choice([50, 200, 512, 1024, 4096]), draw.choice(["full", "even", "skewed"])
    mean = longest // {"full": 1, "even": 2, "skewed": 8}[lengths]
    window, targets = draw.choice([None, None, None, longest // 8]), draw.choice([0, 0, 0, 16])
    return Shape(2**17 // mean, longest, draw.choice([32, 64, 96, 128, 192, 256]), lengths, window, targets)
