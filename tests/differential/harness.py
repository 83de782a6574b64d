"""Runs one draw on the reference and on the kernels, and holds the kernels to the reference, and plans to both."""

import random
import traceback
import warnings
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import opspack
from opspack.runtime import dispatch, faults
from opspack.runtime.plans import recorder, runner
from tests import plans
from tests.differential.draws import quarters
from tests.guards import assert_written, guarding
from tests.jagged.cases import TOLERANCES, is_float
from tests.sparse.cases import floats

BAD_DATA = (ValueError, IndexError, OverflowError)


class Side:
    """Hands a call its tensors: plain ones to the reference, and any strides to the kernels."""

    def __init__(self, device, layouts=None, shifts=False):
        self.device, self._layouts, self._shifts = device, layouts, shifts

    def put(self, tree, grad=False, pinned=False):
        """Copies of the tensors in `tree`. `pinned` leaves them in host memory that a GPU can reach."""
        return tree_map_only(torch.Tensor, lambda t: self._copy(t, pinned).requires_grad_(grad and is_float(t)), tree)

    def _copy(self, tensor, pinned):
        on_host = pinned and self.device == "cuda"
        place = {"pin_memory": True} if on_host else {"device": self.device}
        kind = self._layouts.randrange(8) if self._layouts and tensor.dim() else None
        shape, dtype = list(tensor.shape), tensor.dtype
        if kind == 0:
            empty = torch.zeros([*shape, 2], dtype=dtype, **place)[..., 0]
        elif kind == 1:
            empty = torch.zeros(shape[::-1], dtype=dtype, **place).permute(*reversed(range(len(shape))))
        elif kind == 2:
            empty = torch.zeros([shape[0], 2, *shape[1:]], dtype=dtype, **place)[:, 0]
        elif kind == 3 and self._shifts:
            empty = torch.zeros(tensor.numel() + 1, dtype=dtype, **place)[1:].view(shape)
        else:
            empty = torch.zeros(shape, dtype=dtype, **place)
        return empty.copy_(tensor).detach()

    def grad_for(self, result, positive=False):
        return self.put(quarters(*result.shape, dtype=result.dtype, positive=positive))


class Call(NamedTuple):
    run: Callable[[Side], object]
    """Returns every result, in any nesting."""
    rounds_in: torch.dtype | None = None
    """If the results are not exact, the dtype whose tolerance they get."""


def differentiated(function, *arguments, rounds_in=None):
    """A call that gives the results of `function` and the gradients of its arguments."""

    def run(side):
        own = side.put(arguments, grad=True)
        results = function(*own)
        if not (outputs := floats(results)):
            return results
        grads = [side.grad_for(output) for output in outputs]
        return results, torch.autograd.grad(outputs, floats(own), grads, materialize_grads=True)

    return Call(run, rounds_in)


class Outcome(NamedTuple):
    results: object
    error: Exception | None
    warned: bool


def _outcome(call, side, seed):
    """CUDA kernels report late, so here they report only at the end: every later kernel runs on what was skipped."""
    late, results, error = dispatch.NATIVE.get(side.device) == "cuda", None, None
    torch.default_generator.manual_seed(seed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", RuntimeWarning)
        with pytest.MonkeyPatch.context() as patch:
            for poll in ("poll_thread", "poll_gpus") if late else ():
                patch.setattr(faults, poll, lambda: None)
            try:
                results = call.run(side)
            except BAD_DATA as raised:
                if not traceback.extract_tb(raised.__traceback__)[-1].line.startswith("raise"):
                    raise  # It comes from inside a torch op, where on a GPU it may be a device assert.
                error = raised
            finally:
                patch.undo()
                error = _reported() or error
    return Outcome(results, error, any(warning.category is RuntimeWarning for warning in caught))


def _reported():
    try:
        faults.poll_thread()
        opspack.check()
    except BAD_DATA as error:
        return error
    return None


def _assert_agree(found, expected, rounds_in):
    (found, found_nesting), (expected, nesting) = tree_flatten(found), tree_flatten(expected)
    assert found_nesting == nesting
    assert any(map(torch.is_tensor, expected)), "the call gave nothing to compare"
    for number, (result, wanted) in enumerate(zip(found, expected, strict=True)):
        tolerance = 0
        if rounds_in and is_float(wanted) and wanted.numel():
            tolerance = TOLERANCES[rounds_in] * max(float(wanted.detach().nan_to_num(0, 0, 0).abs().max()), 1)
        try:
            torch.testing.assert_close(result, wanted, rtol=0, atol=tolerance, equal_nan=True, check_device=False)
        except AssertionError as error:
            raise AssertionError(f"result {number} differs: {error}") from None


def compare(case, draw, device):
    call, seed = case(draw), draw.getrandbits(63)
    runner.load()
    with plans.directly(), pytest.MonkeyPatch.context() as patch:
        patch.delitem(dispatch.NATIVE, "cpu")
        expected = _outcome(call, Side("cpu"), seed)
    if expected.error and not draw.malformed:
        raise AssertionError("the reference refused a well-formed draw") from expected.error

    shifts = not draw.widths_select_kernels or draw.option("shifts", [False, False, False, True])
    # Half of the draws go unguarded, because the margins would hide an overrun from a sanitizer.
    with guarding() if draw.chance() else plans.directly(), pytest.MonkeyPatch.context() as patch:
        if draw.chance(0.1):
            patch.setattr(torch, "get_num_threads", lambda: 3)
        found = _outcome(call, Side(device, random.Random(seed), shifts), seed)
        if device == "cuda":
            torch.cuda.synchronize()
    if bool(found.error) != bool(expected.error):
        raise AssertionError(f"the reference raised {expected.error!r}, the kernels {found.error!r}") from found.error
    if expected.error:
        for result in filter(torch.is_tensor, tree_leaves(found.results)):
            assert_written(result)
    else:
        assert found.warned == expected.warned, f"only the {'kernels' if found.warned else 'reference'} warned"
        _assert_agree(found.results, expected.results, call.rounds_in)

    # The first run takes the plans of earlier draws where they hold, and records those that the second takes.
    recorder.oversights.clear()
    for _ in range(2):
        planned = _outcome(call, Side(device, random.Random(seed), shifts), seed)
        assert (bool(planned.error), planned.warned) == (bool(found.error), found.warned), "a plan reports otherwise"
        if not found.error:
            _assert_same_bits(planned.results, found.results)
        elif dispatch.NATIVE[device] == "cpu":  # On a GPU, reports race.
            assert repr(planned.error) == repr(found.error)
    assert not recorder.oversights, "\n".join(recorder.oversights.values())


def _bits(result):
    if not torch.is_tensor(result):
        return result
    dense = result.detach().to_dense().cpu()
    return (
        result.shape,
        result.dtype,
        dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes(),
    )


def _assert_same_bits(planned, direct):
    for number, pair in enumerate(zip(tree_leaves(planned), tree_leaves(direct), strict=True)):
        same = _bits(pair[0]) == _bits(pair[1])
        assert same, f"result {number} differs by plan: {pair[0]} against {pair[1]}"
