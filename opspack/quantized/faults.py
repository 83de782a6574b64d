"""The words for the faults that row updates report. The codes are `UpdateFault` in `csrc/quantized/update.h`.

A lookup reports those of `opspack/tbe/faults.py`.
"""

import functools

from opspack.quantized.layout import PackedLayout
from opspack.runtime import faults
from opspack.runtime.sources import constants

_C = constants("quantized/update.h")
BAD_TABLE, BAD_DESCRIPTION, BAD_ROW, BAD_CACHE_ROW = _C.kBadTable, _C.kBadDescription, _C.kBadRow, _C.kBadCacheRow
PAYLOAD_OUTSIDE, PAYLOAD_SIZE = _C.kPayloadOutside, _C.kPayloadSize

_MESSAGES = {
    BAD_TABLE: "update_table_indices[{0}] = {1} is no table; use a number below len(weights_offsets).",
    BAD_DESCRIPTION: "update {0} is for table {1}, whose entry in weights_tys, D_offsets or weights_offsets is bad; "
    "give it a format from 0 to 6, a positive width, and an offset inside the buffer that its placement names.",
    BAD_ROW: "update_row_indices[{0}] = {1} is no row of table update_table_indices[{0}]; "
    "use a number from 0 to one below that table's rows.",
    PAYLOAD_OUTSIDE: "update_offsets[{0}] = {1} leaves no room for a whole row in update_weights; "
    "pass whole rows, padded to row_alignment.",
    PAYLOAD_SIZE: "update_offsets does not give update {0} the {1} bytes of a row of its table; "
    "pack each row in its table's format, padded to row_alignment.",
    BAD_CACHE_ROW: "lxu_cache_locations[{0}] = {1} is no row of lxu_cache_weights that is wide enough; "
    "use -1 for a row that is not cached.",
}


def _describe(code: int, position: int, value: int) -> Exception:
    kind = IndexError if code in (BAD_TABLE, BAD_ROW, BAD_CACHE_ROW) else ValueError
    return kind("emb_inplace_update: " + _MESSAGES[code].format(position, value))


DESCRIBED_CODE = faults.register(len(_MESSAGES), _describe)


@functools.cache
def table_code(layout: PackedLayout, number: int) -> int:
    table = layout.plain.tables[number]

    def describe(code: int, position: int, value: int) -> Exception:
        return IndexError(
            f"QuantizedTableBatchedEmbedding: rows[{position}] = {value} is no row of table {table.name!r}; "
            f"use numbers from 0 to {table.rows - 1}."
        )

    return faults.register(BAD_ROW + 1, describe)
