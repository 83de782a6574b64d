"""Short ways to the CUDA kernels, for eager calls like earlier ones.

A small step's kernels take a tenth of the time that Python needs to check its arguments and choose them. Both depend
on a signature of dtypes, devices and strides, but hardly on the batch's size. So the first call with a signature takes
the ops' way, which raises any error, and leaves what later ones need. Whatever is unusual takes the ops' way again.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from opspack.meta import tbe as meta
from opspack.runtime import faults
from opspack.runtime.cuda import Kernel
from opspack.runtime.dispatch import NATIVE, type_of
from opspack.runtime.sources import CompilerMissingError
from opspack.tbe import arguments, cache, cuda, ops
from opspack.tbe.layout import MAX_LOOKUPS, Layout
from opspack.tbe.records import Gradient, Lookups, Sorted

_PACKED = (1,)  # The strides of a contiguous vector.
_readers: dict[tuple[Any, ...], "_Reader"] = {}


class _Reader:
    def __init__(self, layout: Layout, output: Tensor, weighted: bool) -> None:
        self._layout, self._device, self._output_dtype = layout, output.device, output.dtype
        self._tables, self._features = len(layout.tables), len(layout.feature_tables)
        self._layout_fields = arguments.layout_fields(layout, output.device)
        self._small = cuda.small_batch(layout)
        self._no_scales = None if meta.is_scaled(layout, weighted) else output.new_empty(0, dtype=torch.float32)
        self._kernels: dict[str, Kernel] = {}

    def __call__(self, weight: Tensor, lookups: Lookups, sorts: bool) -> tuple[Tensor, Sorted | None] | None:
        indices, offsets, weights = lookups
        layout, kernels, count, bags = self._layout, self._kernels, indices.numel(), offsets.numel() - 1
        batch, rest = divmod(bags, self._features)
        if rest or bags < 0 or count + bags > MAX_LOOKUPS or (weights is not None and weights.numel() != count):
            return None
        name, (blocks, threads, split) = cuda.plan_forward(layout, self._device, count, batch, ops.version(layout))
        sorts = sorts and count <= self._small
        if name not in kernels:
            kernels[name] = cuda.compile_reader(name, layout, lookups, weight, self._output_dtype, False)
        if sorts and "sort" not in kernels:
            (kernels["sort"],) = cuda.compile_sort(layout, lookups)

        faults.poll_gpus()
        output = weight.new_empty(batch if layout.pooled else count, layout.width, dtype=self._output_dtype)
        scaling = 0 if weights is None else weights.data_ptr()
        fields = *self._layout_fields, indices.data_ptr(), offsets.data_ptr(), scaling, count, batch
        alarms = arguments.fault_fields(layout, self._device)
        kernels[name](blocks, threads, *fields, *alarms, weight.data_ptr(), output.data_ptr(), 0, split)
        faults.poll_thread()
        if not sorts:
            return output, None
        entries = indices.new_empty(count, 2, dtype=torch.int32)
        scales = entries.new_empty(count, dtype=torch.float32) if self._no_scales is None else self._no_scales
        result = Sorted(entries, scales, entries.new_empty(self._tables, 2))
        fields = *fields, 0, 0, 0, *arguments.sorted_fields(result)
        cuda.sort_small(kernels["sort"], self._tables, fields, entries, scales)
        return output, result


def lookup(
    weight: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None, spec: str, output_dtype: str, sorts: bool
) -> tuple[Tensor, Sorted | None]:
    """The result of `ops.lookup`. With `sorts`, perhaps also that of `ops.sort`, if that is one short kernel."""
    device, signature = weight.device, None
    if (
        NATIVE.get(type_of(device)) == "cuda"
        and weight.stride() == indices.stride() == offsets.stride() == _PACKED
        and device == indices.device == offsets.device
        and (weights is None or (weights.dtype, weights.device, weights.stride()) == (torch.float32, device, _PACKED))
        and cache.find(weight) is None
    ):
        types = weight.dtype, indices.dtype, offsets.dtype, output_dtype, weights is None
        signature = spec, device, types, weight.numel(), weight.data_ptr() % 16
        try:
            if (reader := _readers.get(signature)) and (
                found := reader(weight, Lookups(indices, offsets, weights), sorts)
            ):
                return found
        except CompilerMissingError:
            signature = None
    output = ops.run_lookup(weight, indices, offsets, weights, None, spec, output_dtype)
    if signature and signature not in _readers:
        with contextlib.suppress(CompilerMissingError):
            _readers[signature] = _Reader(Layout.of(spec), output, weights is not None)
    return output, None


class Updater:
    """The updates of one weight by one optimizer. It keeps the last signature, which has the state's addresses too."""

    def __init__(self, spec: str) -> None:
        self._layout = Layout.of(spec)
        self._last: tuple[tuple[Any, ...], cuda.Updater, tuple[int, ...], tuple[int, ...]] | None = None

    def __call__(
        self, weight: Tensor, state: list[Tensor], gradient: list[Tensor], settings: Tensor, rule: str, stochastic: bool
    ) -> None:
        """As `ops.update_`, but it checks only the weight: the rest is of our own making."""
        grad, entries, scales, segments, *factor = gradient
        layout, device, signature = self._layout, weight.device, None
        if NATIVE.get(type_of(device)) == "cuda" and cache.find(weight) is None:
            start, strides, scaling = grad.data_ptr(), grad.stride(), scales.data_ptr() if scales.numel() else 0
            of_weight = device, weight.dtype, weight.numel(), weight.stride()
            of_grad = grad.dtype, strides, start % 16, cuda.is_near(layout, grad), not scaling
            signature = rule, stochastic, of_weight, of_grad, *map(Tensor.data_ptr, (weight, settings, *state))
            if self._last and self._last[0] == signature:
                _, launch, of_layout, of_target = self._last
                own = entries.data_ptr(), scaling, segments.data_ptr(), start, strides[0]
                faults.poll_gpus()
                return launch(entries.shape[0], (*of_layout, *own, factor[0].data_ptr() if factor else 0, *of_target))
        meta.check_weight(weight, layout)
        ops.run_update(weight, state, gradient, settings, layout.spec, rule, stochastic)
        if signature and grad.stride(1) == 1 and cuda.is_aligned(layout, grad):
            target = ops.target_of(weight, state, settings, rule, stochastic)
            with contextlib.suppress(CompilerMissingError):
                launch = cuda.Updater(layout, Gradient(grad, Sorted(entries, scales, segments), None), target, False)
                self._last = signature, launch, arguments.layout_fields(layout, device), arguments.target_fields(target)
