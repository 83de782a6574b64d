"""The compiler holds what Python says of a struct to the struct itself."""

import struct
import subprocess

import pytest

import opspack  # noqa: F401  # Its launchers define the records.
from opspack.runtime import cxx, descriptors, nvrtc
from opspack.runtime.fields import Packed
from opspack.runtime.sources import CSRC, CompileError, Source, constants
from tests import emulator

SORTED = ("entries", "scales", "segments")
MERGE = (
    *(f"{which}.{name}" for which in ("first", "second", "merged") for name in SORTED),
    *("first_size", "second_size", "table_count", "source_shift"),
)


def _compile(suffix, fields):
    source = Source.of(f"tbe/merge.{suffix}", {"RAW": False}, fields)
    if suffix == "cpp":
        return cxx.proven().compile(source)
    if not emulator.has_nvrtc():
        pytest.skip("needs NVRTC")
    return nvrtc.compile_source(source, ["--gpu-architecture=sm_90"])[0]


@pytest.mark.parametrize("suffix", ["cpp", "cu"])
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((*MERGE[:-2], MERGE[-1], MERGE[-2]), "the launcher has source_shift as 8-byte field 11"),
        (MERGE[:-1], "the struct has fields that the launcher lacks"),
        ((*MERGE, "spare"), "spare"),
    ],
    ids=["swapped", "missing", "extra"],
)
def test_wrong_fields_do_not_compile(suffix, fields, message):
    assert _compile(suffix, MERGE)
    with pytest.raises(CompileError, match=message):
        _compile(suffix, fields)


def test_a_launch_changes_only_fields_that_exist():
    packed = Packed({"a": {"b": 1, "c": [None, 3]}, "d": 4})
    assert (packed.paths, packed.words({"d": 5})) == (("a.b", "a.c[0]", "a.c[1]", "d"), [1, 0, 3, 5])
    with pytest.raises(TypeError, match=r"no fields \['e'\]"):
        packed.words({"e": 5})


@pytest.mark.parametrize("record", descriptors.RECORDS, ids=lambda record: record.name)
def test_records_match_their_structs(record):
    lines, formats = [f'#include "{record.path}"'], ""
    for name, code in record.fields.items():
        formats += code
        size = struct.calcsize(code)
        where = f"OFFSET_OF({record.name}, {name}) == {struct.calcsize(formats) - size}"
        lines.append(f"static_assert({where} && sizeof({record.name}::{name}) == {size});")
    lines.append(f"static_assert(sizeof({record.name}) == {struct.calcsize(formats)});")
    macros = ["-DINDEX=i64", "-DOFFSET=i64", "-DOUTPUT=float", "-DMEAN=0", "-DPOOLED=1", "-DWEIGHTED=0", "-DPACK=4"]
    command = ["g++", "-std=c++17", "-fsyntax-only", f"-I{CSRC}", *macros, "-x", "c++", "-"]
    result = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_constants_come_from_the_sources():
    found = constants("tbe/sort.cu")
    assert found.kTile == found.kThreads * found.kItems and found.kBins == 1 << found.kDigitBits
    assert (found.kOffsetOutside, found.kBadId, found.kNoRow) == (0, 2, 2**32 - 1)
    assert not hasattr(found, "kResidentThreads")  # It depends on the target.
