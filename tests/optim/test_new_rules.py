"""Rules of kinds that no optimizer has yet, added to a copy of the sources as `docs/architecture.md` says."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from opspack.optim.base import RowOptimizer
from opspack.runtime import cxx, sources
from opspack.tbe.rules import RULES, Rule
from tests import emulator
from tests.tbe import plain

STRUCTS = """
struct CountingRows : Rule {
  static constexpr bool kRowState = true;
  struct Row { float rate; };
  static INLINE Row begin(const Step& s, const float*, int dim, float& visits) { return {s.lr / (++visits + dim)}; }
  template <class T>
  static INLINE void apply(const Step&, Row row, T g, T& w, T*) { w -= row.rate * g; }
};

struct ByLargest : Rule {
  static constexpr int kMeasures = 2;
  struct Row { float rate; };
  template <class T>
  static INLINE T combine(T x, T y) { return x > y ? x : y; }
  template <class T>
  static INLINE void measure(const Step&, T g, T w, const T*, T* largest) {
    largest[0] = combine(largest[0], g * g), largest[1] = combine(largest[1], w * w);
  }
  static INLINE Row begin(const Step& s, const float* largest, int, float&) {
    return {s.lr * largest[1] / (1 + largest[0])};
  }
  template <class T>
  static INLINE void apply(const Step&, Row row, T g, T& w, T*) { w -= row.rate * g; }
};
"""


def counting_rows(s, w, g, visits):
    w -= s.lr / (visits.add_(1)[:, None] + w.shape[1]) * g


def by_largest(s, w, g):
    w -= s.lr * w.square().amax(1, keepdim=True) / (1 + g.square().amax(1, keepdim=True)) * g


NEW_RULES = {"CountingRows": Rule(counting_rows, (), ("visits",)), "ByLargest": Rule(by_largest)}


@pytest.fixture(autouse=True)
def _new_rules(monkeypatch, tmp_path):
    copy = shutil.copytree(sources.CSRC, tmp_path / "csrc")
    with open(copy / "tbe/rules.h", "a") as file:
        file.write(STRUCTS)
    for module in sources, cxx, emulator:
        monkeypatch.setattr(module, "CSRC", copy)
    for name, rule in NEW_RULES.items():
        monkeypatch.setitem(RULES, name, rule)
    sources.read_with_includes.cache_clear()
    yield
    sources.read_with_includes.cache_clear()


@pytest.mark.parametrize("name", NEW_RULES, ids=["a row state and no measure", "a combine of its own"])
def test_the_kernels_follow_the_formula(backend, name):
    shapes = [(9, 3), (2, 40), (5, 600)]
    module, dense = plain.build(shapes, backend), [torch.randn(s, device=backend, requires_grad=True) for s in shapes]
    optimizer = type(name, (RowOptimizer,), {"_rule": name})(
        [module.weight, *dense], False, lr=0.1, max_gradient=None, stochastic_rounding=False
    )
    twins = plain.tables_of(module) + [parameter.detach().double().requires_grad_() for parameter in dense]
    states = [[twin.new_zeros(len(twin)) for _ in RULES[name].row_states] for twin in twins]
    for _ in range(2):
        batch = plain.draw([rows for rows, _ in shapes], 60, 0, backend, [[1] + [0] * 59, [9] * 60, [1, 1] + [0] * 58])
        grad = torch.randn(60, 643, device=backend)
        for output, others in (module(*batch), dense), (plain.lookup(twins[:3], *batch), twins[3:]):
            ((output * grad).sum() + sum(other.sin().sum() for other in others)).backward()
        optimizer.step()
        optimizer.zero_grad()
        for twin, own in zip(twins, states, strict=True):
            rows = twin.grad.any(1)
            w, *values = (tensor.detach()[rows] for tensor in (twin, *own))
            RULES[name].formula(SimpleNamespace(lr=0.1), w, twin.grad[rows], *values)
            for tensor, value in zip((twin, *own), (w, *values), strict=True):
                tensor.detach()[rows] = value
            twin.grad = None
    for actual, twin in zip([*(module.table(table.name) for table in module.tables), *dense], twins, strict=True):
        plain.assert_close(actual.detach(), twin)
