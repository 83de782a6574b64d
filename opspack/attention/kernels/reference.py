"""Attention in plain PyTorch, for a few hundred queries of one sequence at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from opspack.attention.faults import BAD_TARGETS, SEQUENCES, TOO_MANY_QUERIES
from opspack.attention.kernels.problem import Grads, Problem
from opspack.jagged.faults import report_first
from opspack.jagged.kernels.split_segments import computed

_QUERIES = 256


def _hidden(problem: Problem, positions: Tensor, length: int, targets: int) -> Tensor:
    """`[positions, length]`: which keys the queries at `positions` do not see."""
    context, history = min(problem.context, length), length - targets
    i, j = positions[:, None], torch.arange(length, device=positions.device)
    distance = i.clamp(max(context - 1, 0), history) - j.clamp(max(context - 1, 0), history)
    near = (distance != 0) & (distance <= problem.behind) & (-distance <= problem.ahead)
    return ~(near | (i == j) | ((i < context) & (j < history)))


def _blocks(problem: Problem) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some rows of q, their sequence's rows of k, and what is hidden."""
    keys, queries = problem.keys.checked(), problem.queries.checked()
    lengths, counts = keys.diff(), queries.diff()
    targets = torch.zeros_like(lengths) if problem.targets is None else problem.targets
    report_first(SEQUENCES + TOO_MANY_QUERIES, counts > lengths, counts)
    report_first(SEQUENCES + BAD_TARGETS, (targets < 0) | (targets > (lengths - problem.context).clamp(min=0)), targets)
    sequences = torch.stack([keys[:-1], lengths, queries[:-1], queries[1:], targets], 1).tolist()
    for start, length, begin, end, own_targets in sequences:
        for first in range(begin, end, _QUERIES):
            last = min(first + _QUERIES, end)
            positions = torch.arange(first, last, device=keys.device) + (length - end)
            yield slice(first, last), slice(start, start + length), _hidden(problem, positions, length, own_targets)


def _by_head(rows: Tensor) -> Tensor:
    return rows.transpose(0, 1).to(computed(rows.dtype))


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def attend(problem: Problem, out: Tensor, log_sums: Tensor) -> None:
    q, k, v = map(_by_head, (problem.q, problem.k, problem.v))
    out.zero_(), log_sums.zero_()
    with _without_autocast(out):
        for queries, keys, hidden in _blocks(problem):
            scores = q[:, queries] @ k[:, keys].mT * problem.scale
            if problem.softmax:
                weights = scores.masked_fill_(hidden, -math.inf).softmax(2)
                log_sums[:, queries] = scores.logsumexp(2) / math.log(2)
            else:
                weights = functional.silu(scores).masked_fill_(hidden, 0)
            out[queries] = (weights @ v[:, keys] / problem.divisor).transpose(0, 1)


def differentiate(problem: Problem, grad: Tensor, out: Tensor | None, log_sums: Tensor, grads: Grads) -> None:
    q, k, v = map(_by_head, (problem.q, problem.k, problem.v))
    grad = _by_head(grad) / problem.divisor
    sums = q_grad, k_grad, v_grad = [torch.zeros_like(own) for own in (q, k, v)]
    with _without_autocast(grad):
        for queries, keys, hidden in _blocks(problem):
            scores, weight_grads = q[:, queries] @ k[:, keys].mT * problem.scale, grad[:, queries] @ v[:, keys].mT
            if problem.softmax:
                weights = scores.masked_fill_(hidden, -math.inf).softmax(2)
                score_grads = weights * (weight_grads - (weights * weight_grads).sum(2, keepdim=True))
            else:
                gates = scores.sigmoid()
                weights = (scores * gates).masked_fill_(hidden, 0)
                score_grads = (weight_grads * (gates + weights * (1 - gates))).masked_fill_(hidden, 0)
            q_grad[:, queries] = score_grads @ k[:, keys] * problem.scale
            k_grad[:, keys] += score_grads.mT @ q[:, queries] * problem.scale
            v_grad[:, keys] += weights.mT @ grad[:, queries]
    for result, own in zip(grads, sums, strict=True):
        result.copy_(own.transpose(0, 1))
