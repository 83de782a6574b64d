"""Random training programs give the weights that a plain parameter and `torch.optim` reach in the same program.

`OPSPACK_PROGRAMS=500` runs that many of each kind, and compiles with Inductor on the CPU too.
"""

import contextlib
import copy
import gc
import io
import os

import pytest
import torch
from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from tests import graphs
from tests.optim import programs
from tests.optim.programs import HEADS, Trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*into a dense tensor", "ignore:.*AccumulateGrad node's stream")

LONG = int(os.environ.get("OPSPACK_PROGRAMS", "0"))
heads, seeds = st.sampled_from(sorted(HEADS)), st.integers(0, 999)
has_gradient = precondition(lambda self: self.plain.grad is not None)
BETWEEN_REPLAYS = {
    "nothing": lambda side: None,
    "scale": lambda side: side.grad.mul_(0.5),
    "clip": lambda side: side.clip(),
    "clamp": lambda side: side.grad.clamp_(-0.5, 0.5),
    "flat view": lambda side: side.grad.view(-1).div_(4),
    "backward": lambda side: side.backward(HEADS["alone"], side.batch(7)),
}


class Programs(RuleBasedStateMachine):
    def __init__(self, device, location):
        super().__init__()
        self.device, self.location, self.ours = device, location, None
        self.backend = "inductor" if LONG or device == "cuda" else "aot_eager"

    @initialize(optimizer=st.sampled_from(["SGD", "Adagrad"]), scaled=st.booleans())
    def start(self, optimizer, scaled):
        torch.manual_seed(0)
        self.options = optimizer, scaled
        self.ours = Trainer.of_opspack(self.device, self.location, *self.options)
        self.plain = Trainer.plain(self.ours, *self.options)

    @property
    def sides(self):
        return self.ours, self.plain

    def head(self, name, compiles):
        return programs.compiled(name, backend=self.backend) if compiles else HEADS[name]

    @contextlib.contextmanager
    def aside(self, wanted=True):
        """On a side stream, with the waits that PyTorch asks for."""
        if self.device == "cpu" or not wanted:
            yield
            return
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            yield
        torch.cuda.current_stream().wait_stream(stream)

    @rule(name=heads, compiles=st.booleans(), aside=st.booleans(), passes=st.sampled_from([1, 1, 2, 6]), seed=seeds)
    def backward(self, name, compiles, aside, passes, seed):
        for number in range(seed, seed + passes):
            batch = self.ours.batch(number)
            with self.aside(aside):
                loss = self.ours.loss(self.head(name, compiles), batch)
            loss.backward()
            self.plain.backward(HEADS[name], self.plain.batch(number))

    @rule(compiles=st.booleans(), seed=seeds)
    def backward_from_a_reused_buffer(self, compiles, seed):
        for side, head in (self.ours, self.head("alone", compiles)), (self.plain, HEADS["alone"]):
            buffer = torch.ones(programs.BATCH, programs.WIDTH, device=side.device)
            head(side.model, side.batch(seed)).backward(buffer)
            buffer.data.fill_(100)

    @rule(seed=seeds)
    def backward_with_a_regulariser(self, seed):
        if self.location != "cached":  # The weight itself lacks a cache's newest rows.
            for side in self.sides:
                (side.loss(HEADS["cat"], side.batch(seed)) + side.model.tables.weight.square().sum()).backward()

    @has_gradient
    @rule(factor=st.sampled_from([0.5, -1, torch.tensor(0.25)]), through_data=st.booleans())
    def scale(self, factor, through_data):
        for side in self.sides:
            for parameter in side.model.parameters():
                if parameter.grad is not None:
                    (parameter.grad.data if through_data else parameter.grad).mul_(factor)

    @has_gradient
    @rule(order=st.sampled_from([1, 2, 3, torch.inf]))
    def clip(self, order):
        for side in self.sides:
            side.clip(order)

    @has_gradient
    @rule()
    def clip_values(self):
        for side in self.sides:
            torch.nn.utils.clip_grad_value_(side.model.parameters(), 0.5)

    @has_gradient
    @rule(whole=st.booleans())
    def take_a_view(self, whole):
        for side in self.sides:
            side.view = side.grad.view(-1) if whole else side.grad[4:40]

    @precondition(lambda self: self.plain.view is not None)
    @rule(drops=st.booleans())
    def write_through_the_view(self, drops):
        for side in self.sides:
            side.view.mul_(2)
            side.view = None if drops else side.view

    @has_gradient
    @rule()
    def compare_gradients(self):
        torch.testing.assert_close(self.ours.grad.to_dense().cpu(), self.plain.grad, rtol=1e-3, atol=1e-2)

    @rule(set_to_none=st.booleans())
    def zero(self, set_to_none):
        for side in self.sides:
            side.optimizer.zero_grad(set_to_none)

    @rule(clip=st.booleans(), zero=st.sampled_from([None, True, False]), aside=st.booleans())
    def step(self, clip, zero, aside):
        with self.aside(aside):
            self.ours.step(clip)
        self.plain.step(clip)
        if zero is not None:
            self.zero(zero)

    @rule(rate=st.sampled_from([0.0625, 0.25]))
    def set_the_rate(self, rate):
        for side in self.sides:
            side.optimizer.param_groups[0]["lr"] = rate

    @rule()
    def compare(self):
        programs.assert_same(*self.sides)

    @rule(how=st.sampled_from(["state dicts", "deepcopy"]), location=st.sampled_from(sorted(programs.LOCATIONS)))
    def reload(self, how, location):
        self.forget_gradients()
        if how == "deepcopy":
            self.ours = copy.deepcopy(self.ours)
        else:
            names, file = ("model", "optimizer", "scaler"), io.BytesIO()
            torch.save([getattr(self.ours, name).state_dict() for name in names], file)
            file.seek(0)
            self.location, self.ours = location, Trainer.of_opspack(self.device, location, *self.options)
            for name, saved in zip(names, torch.load(file), strict=True):
                getattr(self.ours, name).load_state_dict(saved)
        self.ours.scaler.scale(torch.zeros((), device=self.device))

    def forget_gradients(self):
        self.zero(True)
        self.ours.view = self.plain.view = None

    def warm_up(self, head, seed):
        """Gives a batch to refill, and leaves gradients of zeros."""
        self.forget_gradients()
        if self.device == "cuda":
            gc.collect()  # A graph that is destroyed during a capture spoils it.
        batch = self.ours.batch(seed)
        with self.aside():
            self.ours.backward(head, batch)
        self.ours.optimizer.zero_grad(set_to_none=False)
        self.ours.model.tables.flush()
        return batch

    def refill(self, batch, name, seed):
        """The plain side runs this batch's backward now, and ours will when it replays."""
        for static, fresh in zip(batch, programs.draw_batch(seed), strict=True):
            static.copy_(fresh)
        self.plain.backward(HEADS[name], self.plain.batch(seed))

    def can_capture(self):
        return self.device == "cuda" or self.location != "cached"  # The stand-in does not record a cache's work.

    @precondition(can_capture)
    @rule(
        name=heads,
        compiles=st.booleans(),
        zeroed=st.sampled_from(["before the capture", "in the graph", "between replays"]),
        between=st.lists(st.sampled_from(sorted(BETWEEN_REPLAYS)), min_size=2, max_size=3),
        clip=st.booleans(),
        seed=seeds,
    )
    def replay_backward(self, name, compiles, zeroed, between, clip, seed):
        head, ours = self.head(name, compiles and self.device == "cuda"), self.ours
        batch = self.warm_up(head, seed)
        ours.optimizer.zero_grad(set_to_none=zeroed == "before the capture")
        with graphs.capture(self.device) as graph:
            if zeroed == "in the graph":
                ours.optimizer.zero_grad(set_to_none=False)
            ours.backward(head, batch)
        for number, action in enumerate(between, seed):
            self.plain.optimizer.zero_grad()
            self.refill(batch, name, number)
            if zeroed == "between replays":
                ours.optimizer.zero_grad(set_to_none=False)
            graph.replay()
            for side in self.sides:
                BETWEEN_REPLAYS[action](side)
                side.step(clip)
        self.forget_gradients()

    @precondition(lambda self: self.can_capture() and not self.options[1])  # A scaler's step waits for the device.
    @rule(
        name=heads,
        way=st.sampled_from(["one graph", "zeroed last", "a graph for the step", "a graph for each pass"]),
        passes=st.integers(1, 2),
        clip=st.booleans(),
        seed=seeds,
    )
    def replay_steps(self, name, way, passes, clip, seed):
        head, ours = HEADS[name], self.ours
        batches = [self.warm_up(head, seed) for _ in range(passes)]
        zero = [lambda: ours.optimizer.zero_grad(set_to_none=False)]
        backwards = [lambda batch=batch: ours.backward(head, batch) for batch in batches]
        step = [lambda: ours.step(clip)]
        if way in ("one graph", "a graph for the step"):
            ours.optimizer.zero_grad()
        stages = {
            "one graph": [backwards + step],
            "zeroed last": [backwards + step + zero],
            "a graph for the step": [backwards, step],
            "a graph for each pass": [*([backward] for backward in backwards), step + zero],
        }[way]
        captured = []
        for stage in stages:
            with graphs.capture(self.device) as graph:
                for action in stage:
                    action()
            captured.append(graph)
        for number in range(3):
            self.plain.optimizer.zero_grad()
            for index, batch in enumerate(batches):
                self.refill(batch, name, seed + 2 * number + index)
            self.plain.step(clip)
            for graph in captured:
                graph.replay()
            self.set_the_rate(0.25 / (1 + number))
        graphs.check()
        self.forget_gradients()

    @precondition(lambda self: self.device == "cuda" and self.location != "cached")
    @rule(
        name=heads, way=st.sampled_from(["make_graphed_callables", "reduce-overhead"]), clip=st.booleans(), seed=seeds
    )
    def train_with_torchs_graphs(self, name, way, clip, seed):
        batch = self.warm_up(HEADS[name], seed)
        self.ours.optimizer.zero_grad()
        if way == "reduce-overhead":
            head = programs.compiled(name, mode=way)
        else:
            module = _Head(self.ours.model, name)
            graphed = torch.cuda.make_graphed_callables(module, batch, allow_unused_input=True)

            def head(_, batch):
                return graphed(*batch)

        for number in range(seed, seed + 3):
            torch.compiler.cudagraph_mark_step_begin()
            self.refill(batch, name, number)
            self.ours.backward(head, batch)
            self.step(clip, True, False)
        # torch keeps an autograd graph from the default stream, with which these parameters cannot be captured again.
        self.reload("deepcopy", self.location)

    def teardown(self):
        if self.ours is not None:
            self.step(False, True, False)
            self.compare()


class _Head(torch.nn.Module):
    def __init__(self, model, name):
        super().__init__()
        self.model, self.head = model, HEADS[name]

    def forward(self, *batch):
        return self.head(self.model, batch)


@pytest.mark.parametrize("stream", range(4 if LONG else 1))
@pytest.mark.parametrize("location", sorted(programs.LOCATIONS))
@torch._dynamo.config.patch(recompile_limit=64)
def test_random_programs_match_a_dense_model(device, location, stream, monkeypatch):
    graphs.install(monkeypatch, device)
    programs.compiled.cache_clear()
    machine = seed(f"{location} {stream}")(lambda: Programs(device, location))
    run_state_machine_as_test(machine, settings=settings(max_examples=LONG // 4 or 50, stateful_step_count=16))
