"""Cross-entropy through a large output layer, a few rows at a time, so that the logits never exist all at once."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad

LOGITS_AT_ONCE = {"cpu": 4 << 20, "cuda": 256 << 20}
FEWEST_ROWS = 256
"""With fewer, reading the weights costs more than multiplying by them."""
VOCABULARY_AT_ONCE = 2048
"""On a CPU."""


def _rows_at_once(weight: Tensor) -> int:
    return max(FEWEST_ROWS, LOGITS_AT_ONCE.get(weight.device.type, LOGITS_AT_ONCE["cuda"]) // len(weight))


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer, without gradients. On some CPUs, one product as wide as a vocabulary runs at half the rate."""
    if hidden.device.type != "cpu" or len(weight) <= VOCABULARY_AT_ONCE:
        return linear(hidden, weight, bias)
    logits = hidden.new_empty(*hidden.shape[:-1], len(weight))
    for part in (slice(start, start + VOCABULARY_AT_ONCE) for start in range(0, len(weight), VOCABULARY_AT_ONCE)):
        logits[..., part] = linear(hidden, weight[part], None if bias is None else bias[part])
    return logits


def in_pieces(layer: nn.Module | None) -> AbstractContextManager[object]:
    """During the block, a model's output layer is `logits_of`, if it is a plain one on a CPU."""
    if type(layer) is not nn.Linear or layer.weight.device.type != "cpu":
        return nullcontext()
    return patch.object(layer, "forward", partial(logits_of, weight=layer.weight, bias=layer.bias))


def log_partition(logits: Tensor) -> Tensor:
    """(rows, vocabulary) to (rows,), in float64. It overwrites `logits`, in pieces that stay in the CPU's cache."""
    results = []
    for part in logits.split(8 if logits.device.type == "cpu" else 1024):
        part = part.to(torch.promote_types(part.dtype, torch.float32))
        top = part.amax(-1, keepdim=True)
        results.append(part.sub_(top).exp_().sum(-1).double().log_() + top[:, 0].double())
    return torch.cat(results)


def describe_rows(logits: Tensor, marks: Tensor) -> Tensor:
    """Like `log_partition`, to (rows, 3 + sets): that, the entropy, and the nats of each set and of the top token.

    `marks` (vocabulary, sets) is 1 where a token is in a set. Tokens that tie for the top count together.
    """
    results, exact = [], torch.promote_types(logits.dtype, torch.float32)
    marks = pad(marks, (0, 0, 0, logits.shape[1] - len(marks))).to(logits.device, exact).T.contiguous()
    for part in logits.split(4 if logits.device.type == "cpu" else 1024):
        top = (part := part.to(exact)).amax(-1, keepdim=True)
        weights = part.sub_(top).clamp_(min=-80).exp()  # Below that come denormal numbers, which are slow.
        sums = [weights.sum(-1, keepdim=True), part.mul_(weights).sum(-1, keepdim=True), weights @ marks.T]
        results.append(torch.cat([*sums, weights.floor_().sum(-1, keepdim=True), top], 1).double())
    total, weighted, masses, top = torch.cat(results).split([1, 1, len(marks) + 1, 1], 1)
    return torch.cat([total.log() + top, total.log() - weighted / total, total.log() - masses.log()], 1)


@torch.no_grad()
def token_nats(hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """(rows, width) to each target's surprisal (rows,), in float64."""
    results, step = [], _rows_at_once(weight)
    for rows, wanted in zip(hidden.split(step), targets.split(step), strict=True):
        logits = logits_of(rows, weight, bias)
        chosen = logits.gather(1, wanted[:, None])[:, 0].double()
        results.append(log_partition(logits) - chosen)
    return torch.cat(results)


def cross_entropy(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The summed loss with label smoothing, to minimise, and the summed nats without it, to report."""
    if torch.is_autocast_enabled(hidden.device.type):
        # What all logits share changes no probability, and would use up bfloat16's few digits: Pythia's lie near 1,000.
        weight = weight - weight.detach().mean(0)
    if not torch.is_grad_enabled():
        nats = token_nats(hidden, weight, bias, targets).sum()
        return nats, nats
    if bias is not None:
        # As one more input that is always 1, the bias needs no passes of its own over the logits.
        padding = 0 if hidden.device.type == "cpu" else 7  # A GPU's fast products want widths in multiples of 8.
        hidden = pad(pad(hidden, (0, 1), value=1), (0, padding))
        weight = torch.cat([weight, pad(bias[:, None], (0, padding))], 1)
    both: tuple[Tensor, Tensor] = _CrossEntropy.apply(hidden, weight, targets, smoothing)  # type: ignore[no-untyped-call]
    return both


class _CrossEntropy(torch.autograd.Function):
    """The gradient at the logits is the softmax less the target, so it is spent at once, while it is in cache."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, targets: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        device, exact = hidden.device.type, weight.dtype
        working = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else exact
        learns = context.needs_input_grad[1]
        to_hidden, to_weight = torch.empty_like(hidden), torch.zeros_like(weight) if learns else weight.new_zeros(())
        loss, nats = weight.new_zeros(()), weight.new_zeros(())
        with torch.autocast(device, enabled=False):
            matrix, step = weight.to(working), _rows_at_once(weight)
            for start in range(0, len(hidden), step):
                rows, wanted = hidden[start : start + step].to(working), targets[start : start + step, None]
                logits = (rows @ matrix.T).to(exact)
                if smoothing:
                    loss += smoothing * (logits.gather(1, wanted)[:, 0] - logits.mean(-1)).sum()
                shares = torch.softmax(logits, -1, out=logits)
                chosen = shares.gather(1, wanted)
                logs = chosen[:, 0].log()
                if (lost := chosen[:, 0] < torch.finfo(exact).tiny).any():  # These probabilities have underflowed.
                    logs[lost] = (rows[lost] @ matrix.T).to(exact).log_softmax(-1).gather(1, wanted[lost])[:, 0]
                nats -= logs.sum()
                shares.scatter_(1, wanted, chosen - (1 - smoothing))
                if smoothing:
                    shares -= smoothing / len(weight)
                shares = shares.to(working)
                to_hidden[start : start + step] = shares @ matrix
                if learns and working == exact:
                    to_weight.addmm_(shares.T, rows)
                elif learns:
                    to_weight += shares.T @ rows
        context.gradients = to_hidden, to_weight if learns else None
        context.mark_non_differentiable(nats)
        return loss + nats, nats

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(each if each is None else each.mul_(outer[0]) for each in gradients), None, None
