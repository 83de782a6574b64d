"""The optimizers' formulas, written out a second time in float64, and a model of plain tables that trains by them."""

import torch

from tests.tbe import plain


def norms(rows):
    return (rows**2).sum(1, keepdim=True).sqrt()


def advance(name, w, g, state, t, lr, eps=None, weight_decay=0.0, decoupled_weight_decay=False, **options):
    """New weights and states for rows `w` with gradient `g` at step `t`. States per row are columns."""
    betas = options.get("betas", (0.9, 0.999))
    if name == "LARS":
        rate = lr * options["eta"] * norms(w) / (norms(g) + weight_decay * norms(w))
        velocity = options["momentum"] * state["momentum_buffer"] + rate * (g + weight_decay * w)
        return w - velocity, {"momentum_buffer": velocity}
    if name == "SGD" and "momentum" in options:
        velocity = options["momentum"] * state["momentum_buffer"] + g + weight_decay * w
        return w - lr * velocity, {"momentum_buffer": velocity}
    if name == "SGD":
        return w - lr * (g + weight_decay * w), {}
    if name == "Adagrad":
        h = g + weight_decay * w
        total = state["sum"] + h**2
        return w - lr * h / (total.sqrt() + (eps or 1e-10)), {"sum": total}
    if name == "RowwiseAdagrad":
        h = g if decoupled_weight_decay else g + weight_decay * w
        total = state["sum"] + (h**2).mean(1, keepdim=True)
        shrunk = w * (1 - lr * weight_decay) if decoupled_weight_decay else w
        w = shrunk - lr * h / (total.sqrt() + (eps or 1e-8))
        return w.renorm(2, 0, options.get("max_norm", 1e9)), {"sum": total}
    squares = g**2 if name in ("Adam", "LAMB") else (g**2).mean(1, keepdim=True)
    m = betas[0] * state["exp_avg"] + (1 - betas[0]) * g
    v = betas[1] * state["exp_avg_sq"] + (1 - betas[1]) * squares
    direction = m / (1 - betas[0] ** t) / ((v / (1 - betas[1] ** t)).sqrt() + (eps or 1e-8))
    direction = direction + weight_decay * w
    if name.endswith("LAMB"):
        direction = direction * norms(w) / norms(direction)
    return w - lr * direction, {"exp_avg": m, "exp_avg_sq": v}


def zero_state(name, w, initial_accumulator_value=0.0, **options):
    by_element, by_row = (torch.full_like(like, initial_accumulator_value) for like in (w, w[:, :1]))
    return {
        "SGD": {"momentum_buffer": by_element} if "momentum" in options else {},
        "Adagrad": {"sum": by_element},
        "RowwiseAdagrad": {"sum": by_row},
        "Adam": {"exp_avg": by_element, "exp_avg_sq": by_element.clone()},
        "PartialRowwiseAdam": {"exp_avg": by_element, "exp_avg_sq": by_row},
        "LARS": {"momentum_buffer": by_element},
    }[name.replace("LAMB", "Adam")]


class Twin:
    """Copies a module's tables, and trains the rows that are looked up."""

    def __init__(self, module, name, **options):
        self.module, self.name, self.options, self.steps = module, name, options, 0
        self.features, self.pooling = module._layout.feature_tables, module._layout.pooling
        self.tables = plain.tables_of(module)
        self.states = [zero_state(name, table.detach(), **options) for table in self.tables]
        self.touched = [torch.zeros_like(table[:, 0], dtype=torch.bool) for table in self.tables]

    def __call__(self, indices, offsets, weights=None):
        batch = (len(offsets) - 1) // len(self.features)
        for feature, table in enumerate(self.features):
            ids = indices[offsets[feature * batch] : offsets[(feature + 1) * batch]]
            self.touched[table][ids[(ids >= 0) & (ids < len(self.tables[table]))]] = True
        return plain.lookup(self.tables, indices, offsets, weights, self.features, self.pooling)

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for table, state, rows in zip(self.tables, self.states, self.touched, strict=True):
            own = {key: value[rows] for key, value in state.items()}
            table[rows], own = advance(self.name, table[rows], table.grad[rows], own, self.steps, **self.options)
            for key, value in own.items():
                state[key][rows] = value
            table.grad = None
            rows.zero_()

    def check(self, optimizer=None):
        for described, table, state in zip(self.module.tables, self.tables, self.states, strict=True):
            plain.assert_close(self.module.table(described.name), table)
            for key, value in state.items() if optimizer else ():
                actual = optimizer.state[self.module.weight][f"tables.{described.name}.{key}"]
                torch.testing.assert_close(actual.double().view_as(value), value, rtol=1e-4, atol=1e-4)
