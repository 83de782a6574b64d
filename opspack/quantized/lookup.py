"""The op that looks up packed rows."""

from torch import Tensor

from opspack.meta import quantized as meta
from opspack.quantized.kernels import lookup as kernels
from opspack.quantized.layout import PackedLayout
from opspack.runtime.operators import operator
from opspack.tbe.dynamic.ops import with_rows
from opspack.tbe.kernels.records import Lookups


@operator("quantized_lookup", meta.lookup)
def op(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    per_sample_weights: Tensor | None,
    spec: str,
    output_dtype: str,
) -> Tensor:
    """Looks up, decodes and pools. An id that a dynamic table lacks is padding."""
    output = meta.lookup(weight, indices, offsets, per_sample_weights, spec, output_dtype)
    layout, lookups = PackedLayout.of(spec), Lookups.of(indices, offsets, per_sample_weights)
    if layout.plain.dynamic:
        lookups = with_rows(layout.maps(weight), layout.plain, lookups)
    kernels.run(weight.device, layout, lookups, weight, output)
    return output
