"""The policy of a dynamic table as `docs/dynamic.md` states it, on Python's lists and dicts."""

import collections
import hashlib
import math

import torch

MASK = 2**64 - 1
EXTREMES = [-(2**63), 2**63 - 1, -2, -3, 0, 2**31, 2**32 - 1, -(2**31)]


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def initial_row(table, id_):
    key = int.from_bytes(hashlib.blake2b(f"{table.seed}:{table.name}".encode(), digest_size=8).digest(), "little")
    high, low = divmod(mix(id_ ^ key), 2**32)
    mantissa, exponent = math.frexp(table.init_scale)
    row = []
    for column in range(table.dim):
        x = (low + column // 2 * (high | 1)) % 2**32
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        level = (x ^ x >> 16) // 65536 ** (column % 2) % 65536
        row.append((2 * level - 65535) / 65536 * int(mantissa * 128) / 128 * 2.0**exponent)
    return torch.tensor(row)


def coarse(x, bits):
    shift = max(x.bit_length() - 1 - bits, 0)
    return (shift << bits) + (x >> shift)


class Policy:
    """Which id has which row. It never forgets a sighting, as a table with few candidates does not."""

    def __init__(self, table):
        self.table, self.clock, self.cursor = table, 0, 0
        self.owners, self.row_of, self.last, self.uses = [], {}, {}, {}
        self.seen, self.counts = collections.Counter(), collections.Counter()

    def holds(self, id_):
        return id_ in self.row_of and self.clock - self.last[id_] < (self.table.ttl or math.inf)

    def residents(self):
        return sorted(filter(self.holds, self.row_of))

    def stats(self):
        counts = {name: self.counts[name] for name in ("hits", "misses", "admissions", "evictions", "refusals")}
        return {"rows": len(self.residents()), "steps": self.clock, **counts}

    def _staleness(self, id_):
        age = self.clock + 1 - self.last[id_]
        if not self.holds(id_):
            return (math.inf,)
        if self.table.eviction == "lru":
            return (coarse(age, 7),)
        return -min(coarse(self.uses[id_], 3), 62), min(coarse(age, 2), 63)

    def _victims(self, wanted, lookups):
        used = len(self.owners)
        size = min(used, max(8 * wanted, wanted + lookups, 4096))
        window = [(self.cursor + place) % used for place in range(size)]
        self.cursor = (self.cursor + size) % used
        idle = [row for row in window if self.last[self.owners[row]] <= self.clock]
        chosen = set(sorted(idle, key=lambda row: self._staleness(self.owners[row]), reverse=True)[:wanted])
        return [row for row in window if row in chosen]

    def step(self, ids):
        """Returns the ids that it admits."""
        lookups = collections.Counter(id_ for id_ in ids if id_ != -1)
        if not lookups:
            return []
        admitted, waiting = [], []
        for id_, count in lookups.items():
            self.counts["hits" if self.holds(id_) else "misses"] += count
            if self.holds(id_):
                self.last[id_], self.uses[id_] = self.clock + 1, self.uses[id_] + 1
                continue
            self.seen[id_] += count
            if self.seen[id_] >= self.table.min_count:
                del self.seen[id_]
                (admitted if id_ in self.row_of else waiting).append(id_)
        for id_ in admitted:
            self.last[id_], self.uses[id_] = self.clock + 1, 1
        rows = list(range(len(self.owners), self.table.rows)[: len(waiting)])
        if (free := len(rows)) < len(waiting) and self.owners:
            rows += self._victims(len(waiting) - free, lookups.total())
        self.owners += [None] * free
        for id_, row in zip(waiting, rows, strict=False):
            if (old := self.owners[row]) is not None:
                self.counts["evictions"] += self.holds(old)
                del self.row_of[old]
            self.owners[row], self.row_of[id_], self.last[id_], self.uses[id_] = id_, row, self.clock + 1, 1
            admitted.append(id_)
        self.counts["admissions"] += len(admitted)
        self.counts["refusals"] += len(waiting) - len(rows)
        self.clock += 1
        return admitted


class Trained(Policy):
    """With each resident id's row, trained by Adagrad."""

    def __init__(self, table, lr, initial=0.0):
        super().__init__(table)
        self.lr, self.initial, self.values, self.sums = lr, initial, {}, {}

    def read(self, ids, training=True):
        def row(id_):
            if self.holds(id_):
                return self.values[id_]
            return initial_row(self.table, id_) if training and id_ != -1 else torch.zeros(self.table.dim)

        return torch.stack([*map(row, ids)]) if ids else torch.zeros(0, self.table.dim)

    def train(self, ids, grads):
        for id_ in self.step(ids):
            self.values[id_], self.sums[id_] = initial_row(self.table, id_), torch.full((self.table.dim,), self.initial)
        totals = collections.defaultdict(int)
        for id_, grad in zip(ids, grads, strict=True):
            totals[id_] = totals[id_] + grad
        for id_ in filter(self.holds, totals):
            self.sums[id_] = self.sums[id_] + totals[id_] ** 2
            self.values[id_] = self.values[id_] - self.lr * totals[id_] / (self.sums[id_].sqrt() + 1e-10)


def raw(number):
    """A signed 64-bit id for each number, with the hard ones first."""
    if number < len(EXTREMES):
        return EXTREMES[number]
    return number << 32 if number % 3 == 0 else mix(number) - 2**63


def stream(rng, steps, size, spread, drift=0):
    """Batches of up to `size` skewed ids among `spread`, of which the colder half moves on by `drift` a step."""
    for step in range(steps):
        numbers = [int(spread * rng.random() ** 2) for _ in range(rng.randint(0, size))]
        ids = [raw(n + (step * drift if n >= spread // 4 else 0)) if rng.random() > 0.05 else -1 for n in numbers]
        yield ids[:1] * len(ids) if rng.random() < 0.05 else ids


def owners(module, name):
    """The id in each row that has been given out."""
    ids = module.state_dict()[f"tables.{name}.records"][:, 0]
    return ids[ids != -1].tolist()


def assert_same_map(module, policy):
    name = policy.table.name
    assert owners(module, name) == policy.owners
    assert module.id_stats(name) == policy.stats()


def assert_same_state(module, other, rtol=0, atol=0):
    """The tolerance is for floats only."""
    mine, theirs = module.state_dict(), other.state_dict()
    assert mine.keys() == theirs.keys()
    for key, value in mine.items():
        tolerance = {"rtol": rtol, "atol": atol} if value.is_floating_point() else {}
        torch.testing.assert_close(value, theirs[key], check_device=False, **tolerance)
