"""Attention as its definition reads, in float64, and batches to try it on."""

from dataclasses import dataclass, field

import torch

import opspack
from tests.jagged.plain import offsets_of

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
"""Of the greatest error, over the greatest magnitude."""


def allowed(length, targets=0, context=0, window=None, causal=True):
    """HSTU's mask, as its reference builds it."""
    merged = max(min(context, length) - 1, 0)
    end = length - merged - targets
    ids = (torch.arange(length) - merged).clamp(0, end)
    distance = ids[:, None] - ids if causal else (ids[:, None] - ids).abs()
    mask = torch.eye(length, dtype=torch.bool) | (distance > 0)
    if window is not None:
        mask &= distance <= window
    return mask | ((ids[:, None] == 0) & (ids < end)) if context else mask


def attention(
    q,
    k,
    v,
    offsets,
    activation="softmax",
    scale=None,
    divisor=1,
    num_targets=None,
    q_offsets=None,
    max_length=0,
    **mask,
):
    out = q.new_zeros(*q.shape[:2], v.shape[2]) + sum(x[:0].sum() for x in (q, k, v))
    keys, queries = offsets.tolist(), (offsets if q_offsets is None else q_offsets).tolist()
    for b in range(len(keys) - 1):
        own, asked = slice(*keys[b : b + 2]), slice(*queries[b : b + 2])
        length, count = len(k[own]), len(q[asked])
        seen = allowed(length, 0 if num_targets is None else int(num_targets[b]), **mask)[length - count :].to(q.device)
        scores = torch.einsum("ihd,jhd->hij", q[asked], k[own]) * (scale or q.shape[2] ** -0.5)
        if activation == "softmax":
            weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
        else:
            weights = scores * scores.sigmoid() * seen
        out[asked] = torch.einsum("hij,jhd->ihd", weights, v[own]) / divisor
    return out


@dataclass
class Case:
    lengths: tuple[int, ...] = (5, 0, 37, 1, 70)
    options: dict = field(default_factory=dict)
    queries: tuple[int, ...] | None = None
    targets: tuple[int, ...] | None = None
    heads: int = 2
    width: int = 24
    v_width: int = 8
    dtype: torch.dtype = torch.float32
    margins: tuple[int, int] = (0, 0)
    """The rows before the first sequence, and after the last."""

    def arguments(self, device):
        """(q, k, v, offsets), and the keywords."""
        before, after = self.margins
        rows = [before + sum(own) + after for own in (self.queries or self.lengths, self.lengths, self.lengths)]
        widths = self.width, self.width, self.v_width
        heads = [torch.randn(n, self.heads, d).to(device, self.dtype) for n, d in zip(rows, widths, strict=True)]
        keywords = dict(self.options)
        if self.queries is not None:
            keywords["q_offsets"] = offsets_of(torch.tensor(self.queries, dtype=torch.int64), before).int().to(device)
        if self.targets is not None:
            keywords["num_targets"] = torch.tensor(self.targets, dtype=torch.int64, device=device)
        return (*heads, offsets_of(torch.tensor(self.lengths, dtype=torch.int64), before).to(device)), keywords


def differentiate(function, arguments, keywords, grad):
    """The result, and the gradients of q, k and v."""
    leaves = [x.detach().requires_grad_() for x in arguments[:3]]
    out = function(*leaves, *arguments[3:], **keywords)
    return out.detach(), *torch.autograd.grad(out, leaves, grad.to(out))


def assert_close(found, expected, dtype):
    for name, result, wanted in zip(("out", "q.grad", "k.grad", "v.grad"), found, expected, strict=True):
        most = max(float(wanted.abs().max()), 1e-3) if wanted.numel() else 0
        torch.testing.assert_close(
            result.double(),
            wanted.double(),
            rtol=0,
            atol=TOLERANCES[dtype] * most,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def check_arguments(arguments, keywords, function=opspack.jagged_attention):
    q, k, v, offsets = arguments
    grad = torch.randn(*q.shape[:2], v.shape[2]).to(q)
    found = differentiate(function, arguments, keywords, grad)
    assert {result.dtype for result in found} == {q.dtype}
    assert_close(
        found, differentiate(attention, (q.double(), k.double(), v.double(), offsets), keywords, grad), q.dtype
    )


def check(case, device, function=opspack.jagged_attention):
    check_arguments(*case.arguments(device), function)
