"""Loading, refusing and refreshing packages, through the C interface."""

import contextlib
import copy
import dataclasses
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

import opspack
from opspack import DynamicTable, Table
from opspack.quantized import tensor_files
from opspack.runtime.plans import ranges
from opspack.runtime.plans.tape import MEANINGS, C
from opspack.runtime.sources import CSRC
from opspack.serving import machine
from tests.serving.loaded import Function, Loaded, Refused, call, collected_warnings, export
from tests.tbe import plain


def look_up(module, ids):
    return torch.cat(list(module({"raw": ids << 33, "plain": ids}).values()), 1)


class Trainer:
    def __init__(self, device="cpu", **options):
        tables = [DynamicTable("raw", 12, 4), Table("plain", 30, 6)]
        self.model = Function(look_up, opspack.EmbeddingDict(tables, {"raw": "raw", "plain": "plain"}, **options))
        self.ids, self.tracker = torch.arange(30, device=device), opspack.RowTracker(self.model.to(device))
        self._optimizer = opspack.optim.SGD(self.model.parameters(), lr=0.1)

    def publish(self, formats="int8"):
        self.model((self.ids[torch.randperm(30)[:9]],)).sin().sum().backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self.tracker.publish(formats)

    def package(self, folder):
        return Loaded(export(opspack.quantize(self.model, "int8"), (self.ids,)), folder)

    def expected(self):
        return opspack.quantize(self.model, "int8")((self.ids,))


def test_deltas_reach_static_and_dynamic_tables(device, tmp_path):
    trainer, removed = Trainer(device), 0
    trainer.publish()
    with trainer.package(tmp_path / "package") as served:
        for sequence in range(2, 6):
            served.apply(delta := trainer.publish())
            removed += len(delta.modules["held.0"].tables["raw"].removed)
            assert torch.equal(served((trainer.ids,)), trainer.expected())
            assert machine.library().opspack_sequence(os.fsencode(served.folder)) == sequence
    assert removed


def test_the_dense_weights_beside_a_shared_module_are_found(tmp_path):
    trainer = Trainer()
    trainer.model.again = trainer.model.held[0]
    trainer.model.register_buffer("scale", torch.ones(1))
    # Only a delta that fits gets as far as asking for a setter.
    with trainer.package(tmp_path / "package") as served, pytest.raises(Refused, match="pass a setter"):
        served.apply(trainer.publish())


def test_a_refused_delta_gets_the_words_of_python_and_changes_nothing(tmp_path):
    trainer = Trainer()
    twin = opspack.quantize(trainer.model, "int8")
    with trainer.package(tmp_path / "package") as served:
        served.apply(first := trainer.publish())
        expected, second = twin.apply(first)((trainer.ids,)), trainer.publish()
        outside, other_format = copy.deepcopy(second), copy.deepcopy(second)
        outside.modules["held.0"].tables["plain"].rows[-1] = 30
        other_format.modules["held.0"].formats["plain"] = "int4"
        with_dense = dataclasses.replace(second, dense={"bias": torch.ones(1)})
        for delta in first, trainer.publish(), Trainer().publish(), outside, other_format, with_dense:
            with pytest.raises(ValueError) as in_python:
                twin.apply(delta)
            with pytest.raises(Refused) as in_c:
                served.apply(delta)
            assert str(in_c.value) == str(in_python.value)

        second.save(path := tmp_path / "cut")
        whole = path.read_bytes()
        for size in 0, 9, len(whole) // 2, len(whole) - 1:
            path.write_bytes(whole[:size])
            with pytest.raises(Refused, match="cut short"):
                call("apply", served.folder, path, None, None)
        with pytest.raises(Refused, match="is a package; name a delta"):
            call("apply", served.folder, served.folder / "plans.safetensors", None, None)
        assert torch.equal(served((trainer.ids,)), expected)
        served.apply(second)


def test_threads_and_packages_share_a_process(device, tmp_path):
    """A thread gets only its own faults, and a request all of a delta or none."""
    trainers = Trainer(device), Trainer(device)
    ids = trainers[0].ids
    with trainers[0].package(tmp_path / "a") as a, trainers[1].package(tmp_path / "b") as b:
        states, deltas = [trainers[0].expected()], []
        for _ in range(10):
            deltas.append(trainers[0].publish())
            states.append(trainers[0].expected())
        other = trainers[1].expected()

        def serve(number):
            bad = ids.where(ids != number, 100 + number)
            for _ in range(30):
                result = a((ids,))
                assert any(torch.equal(result, state) for state in states)
                with pytest.raises(Refused, match=f"the id {100 + number}, at flat position {number} of 'plain'"):
                    b((bad,))
                assert torch.equal(b((ids,)), other)

        with ThreadPoolExecutor(3) as pool:
            jobs = [pool.submit(serve, number) for number in range(3)]
            for delta in deltas:
                a.apply(delta)
            for job in jobs:
                job.result()
        assert torch.equal(a((ids,)), states[-1])


def test_a_request_need_not_be_begun(device, tmp_path):
    trainer = Trainer(device)
    with trainer.package(tmp_path / "package") as served:
        with contextlib.suppress(RuntimeError):  # A GPU may report it only at the end.
            served.module((trainer.ids + 1,))
        with pytest.raises(Refused, match="the id 30, at flat position 29 of 'plain'"):
            call("end")
        served.apply(trainer.publish())
        result = served.module((trainer.ids,))
        call("end")
    assert torch.equal(result, trainer.expected())


def test_the_header_is_c():
    subprocess.run(["g++", "-x", "c", "-std=c99", "-Werror", "-fsyntax-only", CSRC / "serving/opspack.h"], check=True)


def test_a_warning_reaches_the_handler(device, tmp_path):
    trainer = Trainer(device, bounds="warn")
    bad = trainer.ids + 1
    with trainer.package(tmp_path / "package") as served, collected_warnings() as messages:
        result = served((bad,))
    with pytest.warns(RuntimeWarning) as caught:
        assert torch.equal(result, opspack.quantize(trainer.model, "int8")((bad,)))
        opspack.check()
    assert messages == [str(caught[0].message)]


def test_inputs_are_checked_against_the_program(tmp_path):
    model = Function(lambda x, offsets, y: opspack.jagged_reduce(x, offsets) + y)
    x, offsets, y = good = torch.ones(6, 4), torch.tensor([0, 1, 3, 6]), torch.ones(3, 4)
    batch = Dim("batch", max=5)
    shapes = (({0: Dim("rows")}, {0: batch + 1}, {0: batch}),)
    with Loaded(torch.export.export(model, (good,), dynamic_shapes=shapes), tmp_path / "package") as served:
        for bad, words in [
            ((x, offsets), "there are 2 tensors, but the program takes 3"),
            ((x, offsets.int(), y), r"arguments_1 has another dtype or device .* pass int64 \[s\d+ \+ 1\] on cpu"),
            ((x[:, :2].clone(), offsets, y), r"arguments_0 has shape \[6, 2\]"),
            ((x, offsets, y[:2]), r"arguments_2 has shape \[2, 4\]"),
            ((x, torch.arange(7), x), "from 0 to 5"),
            ((x, offsets, torch.ones(4, 3).T), "arguments_2 is not contiguous"),
        ]:
            with pytest.raises(Refused, match=words):
                served(bad)
        unaligned = torch.arange(25.0)[1:].view(6, 4), offsets, y
        assert torch.equal(served(unaligned), model(unaligned))


def test_tables_that_no_lookup_reads_are_not_left_stale(tmp_path):
    modules = [opspack.TableBatchedEmbedding([Table("t", 30, 4)]) for _ in range(2)]
    model = Function(lambda first, second, ids: first.lookup("t", ids) + second.table("t")[0, :4], *modules)
    tracker, program = opspack.RowTracker(model), export(opspack.quantize(model, "int8"), (torch.arange(9),))
    with Loaded(program, tmp_path / "package") as served, pytest.raises(Refused, match=r"'held\.1', which the program"):
        served.apply(tracker.publish("int8"))


def test_hundreds_of_features(tmp_path):
    module = opspack.EmbeddingDict([Table("t", 30, 4)], {str(number): "t" for number in range(300)})
    model = Function(lambda own, *ids: own(dict(zip(own.features, ids, strict=True))), module.requires_grad_(False))
    example = tuple(torch.randint(30, (3,)) for _ in range(300))
    with Loaded(torch.export.export(model, (example,)), tmp_path / "package") as served:
        torch.testing.assert_close(served(example), model(example), rtol=0, atol=0)


def test_one_package_serves_batches_whose_work_is_cut_in_either_way(device, tmp_path):
    """With many features, a large batch takes a launch more than a small one."""
    tables = [Table(str(number), 30, 64) for number in range(300)]
    module = opspack.TableBatchedEmbedding(tables, kernel="v2", device=device).requires_grad_(False)
    model = Function(
        lambda *given: (given[0](*given[2:]), given[1](*given[2:])), module, opspack.quantize(module, "int8")
    )
    batches = [plain.draw([30] * 300, batch, 3, device) for batch in (2, 1, 40)]
    with Loaded(export(model, batches[0]), tmp_path / "package") as served:
        for batch in batches:
            torch.testing.assert_close(served(batch), model(batch), rtol=0, atol=0)


def test_an_op_that_only_calls_others_is_opened(tmp_path):
    library = torch.library.Library("elsewhere", "FRAGMENT")
    library.define("offsets(Tensor lengths) -> Tensor")
    library.impl("offsets", opspack.asynchronous_complete_cumsum, "CompositeImplicitAutograd")
    with Loaded(export(Function(torch.ops.elsewhere.offsets), (torch.arange(3),)), tmp_path / "package") as served:
        assert served((torch.arange(5),)).tolist() == [0, 0, 1, 3, 6, 10]


def test_a_write_reaches_a_strided_view(tmp_path):
    def write(target, slots, values):
        opspack.masked_index_put_((result := target.clone())[:, 1:3], slots, values)
        return result

    given = torch.zeros(5, 4), torch.tensor([4, -1, 0]), torch.randn(3, 2)
    with Loaded(export(Function(write), given), tmp_path / "package") as served:
        assert torch.equal(served(given), write(*given))


def test_a_damaged_folder_is_refused(tmp_path):
    whole, other = Trainer().package(tmp_path / "whole").folder, Trainer().package(tmp_path / "other").folder
    checked = [path.relative_to(whole) for path in whole.rglob("*.s[ao]*")]
    assert len(checked) > 5
    for number, name in enumerate(checked):
        path = shutil.copytree(whole, folder := tmp_path / f"copy{number}") / name
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        for damaged in data, data[:100]:
            path.write_bytes(damaged)
            with pytest.raises(Refused, match=f"{name}' is cut short, damaged"):
                call("load", folder)
        path.unlink()
        with pytest.raises(Refused, match=f"{name}' cannot be opened"):
            call("load", folder)
    shutil.copy(other / "tables.safetensors", whole)
    with pytest.raises(Refused, match="from another package"):
        call("load", whole)


@pytest.mark.parametrize(
    ("version", "target", "words"),
    [
        (2, {}, "format version 2, but this opspack reads up to 1"),
        (1, {"machine": "vax"}, "is for vax, but this machine is"),
        (1, {"instructions": ["avx9000"]}, r"instruction set with \[avx9000\], which this CPU lacks"),
        (1, {"torch": [9, 0]}, "made with torch 9.0, but libtorch is 2"),
        (1, {"gpu": 35}, "for a GPU of sm_35, but this"),
    ],
)
def test_a_package_for_another_machine_is_refused(version, target, words, tmp_path):
    program = export(Function(opspack.asynchronous_complete_cumsum), (torch.arange(4),))
    path = Loaded(program, tmp_path / "package").folder / "plans.safetensors"
    manifest, tensors = tensor_files.load(path, "package", 1)
    manifest["target"] |= target
    tensor_files.save(path, "package", version, manifest, tensors)
    with pytest.raises(Refused, match=words):
        call("load", path.parent)


def test_a_package_is_loaded_once_and_can_be_unloaded(tmp_path):
    trainer = Trainer()
    served = trainer.package(tmp_path / "package")
    for _ in range(2):
        with served, pytest.raises(Refused, match="loaded already"):
            assert torch.equal(served((trainer.ids,)), trainer.expected())
            call("load", served.folder)
        with pytest.raises(Refused, match="not loaded"):
            served((trainer.ids,))
        with pytest.raises(RuntimeError, match="call opspack_load"):
            served.module((trainer.ids,))
        with pytest.raises(Refused, match="call opspack_load"):
            call("end")


@torch.library.custom_op("elsewhere::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


twice.register_fake(torch.empty_like)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda _, ids: twice(ids), "elsewhere::twice cannot be packaged"),
        (lambda _, ids: opspack.jagged_unique_indices(ids[:2], ids[:2], ids[:2], ids), "unique_indices cannot be"),
        (
            lambda module, ids: look_up(module, ids) + module.weight[0],
            "select.int cannot be .* tables of held.0.weight",
        ),
    ],
)
def test_what_cannot_be_packaged_is_named(function, words, tmp_path):
    trainer = Trainer()
    program = export(Function(function, opspack.quantize(trainer.model.held[0], "int8")), (trainer.ids,))
    with pytest.raises(NotImplementedError, match=words):
        opspack.package(program, tmp_path / "package")
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused(tmp_path):
    program = export(Function(torch.sin), (torch.ones(3),))
    with pytest.raises(TypeError, match="must be an ExportedProgram"):
        opspack.package(program.module(), tmp_path)
    with pytest.raises(ValueError, match="'freezing', which would hide weights"):
        opspack.package(program, tmp_path, inductor_configs={"freezing": True})
    with pytest.raises(ValueError, match="arguments_0 is no plain contiguous tensor"):
        opspack.package(export(Function(torch.sin), (torch.ones(3, 4).T,)), tmp_path)
    (tmp_path / "kept").touch()
    with pytest.raises(FileExistsError, match="not empty"):
        opspack.package(program, tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests have a real driver")
def test_cuda_plans_on_the_emulator(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.serving.emulated", tmp_path], check=True)


OPCODES = sorted(set(MEANINGS) - {C.kScale})
STEPS = st.tuples(st.sampled_from(OPCODES), st.integers(0, 99), st.integers(0, 99), st.booleans())


@given(st.lists(st.integers(-40, 300), min_size=6, max_size=6), st.lists(STEPS, min_size=60, max_size=60))
def test_what_is_known_of_an_integer_is_true(numbers, steps):
    """A wrong certainty would leave a plan out of a package."""
    facts = ranges.Facts()
    known = [
        (facts.unknown(min(own, 0), 1000, factor), own * factor)
        for own, factor in zip(numbers, (1, 1, 16), strict=False)
    ]
    known += [(ranges.constant(own), own) for own in (*numbers[3:], 1, 4, 16)]
    for opcode, first, second, is_guard in steps:
        (a, x), (b, y) = known[first % len(known)], known[second % 9 if is_guard else second % len(known)]
        if opcode in (C.kShiftLeft, C.kShiftRight) and not 0 <= y < 20:
            continue
        if (opcode in (C.kDivide, C.kModulo) and y == 0) or abs(value := int(MEANINGS[opcode](x, y))) > 2**40:
            continue
        result = facts.compute(opcode, a, b)
        choices = facts.choices(result, 64)
        assert choices is None or value in choices
        if is_guard and choices is not None and len(choices) > 1:
            facts.learn(result, value)
        known.append((result, value))
    assert all(facts.range(own)[0] <= value <= facts.range(own)[1] for own, value in known)
