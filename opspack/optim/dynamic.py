"""The step on a module with dynamic tables: admit, start the new rows, and then update as for any table."""

import warnings
from collections.abc import Callable

from torch import Tensor

from opspack.meta.dynamic import check_maps
from opspack.optim.group import Group
from opspack.optim.scaling import Scale
from opspack.optim.state import State
from opspack.tbe import observers, ops
from opspack.tbe.dynamic import ops as dynamic
from opspack.tbe.dynamic.faults import dense_gradient_error
from opspack.tbe.dynamic.maps import MAPS_ATTRIBUTE
from opspack.tbe.gradient import RowGradient
from opspack.tbe.kernels.records import Sorted
from opspack.tbe.layout import SPEC_ATTRIBUTE, Layout
from opspack.tbe.rules import RULES

_STEPPER = "_opspack_stepper"
"""Set on the maps, to the id of the state that last stepped them."""


def state_for(parameter: Tensor, rule: str, seed: int, initial: float) -> State:
    spec = getattr(parameter, SPEC_ATTRIBUTE, None)
    return (DynamicState if spec and Layout.of(spec).dynamic else State)(parameter, rule, seed, initial)


class DynamicState(State):
    _stepped: int | None = None  # Its own id when it last stepped, which a copy does not share.

    def prepare(self, parameter: Tensor, grad: Tensor, group: Group, scale: Scale) -> Callable[[], None]:
        assert self.spec is not None
        layout, maps = Layout.of(self.spec), getattr(parameter, MAPS_ATTRIBUTE, None)
        if maps is None:
            raise RuntimeError(
                "this weight has dynamic tables, but was copied without its module, which knows their ids; "
                "copy the module and the optimizer in one call"
            )
        if not isinstance(grad, RowGradient) or grad._contents.spec != self.spec or grad._contents.dense is not None:
            raise dense_gradient_error(layout)
        if parameter.is_cpu and parameter.is_shared():
            raise NotImplementedError(
                "dynamic tables in shared memory cannot be trained, since processes would give one row to two ids; "
                "give each process a copy, and call opspack.replicate"
            )
        check_maps(maps, layout, parameter.device)
        dynamic.follow_writes(maps, layout)
        if self._stepped == id(self) != getattr(maps, _STEPPER, id(self)) and len(self.buffers) > 1:
            warnings.warn(
                "another optimizer has stepped these dynamic tables since this one did, so ids that it admitted have "
                "the state of their rows' former owners here; keep to one optimizer for them",
                RuntimeWarning,
                stacklevel=2,
            )
        return super().prepare(parameter, grad, group, scale)

    def _update_rows(
        self,
        layout: Layout,
        rule: str,
        weight: Tensor,
        gradient: list[Tensor] | None,
        settings: Tensor,
        stochastic: bool,
        skip: Tensor | None,
    ) -> None:
        if gradient is None:
            return super()._update_rows(layout, rule, weight, gradient, settings, stochastic, skip)
        output_grad, entries, scales, segments, *factor = gradient
        maps, flat, per_element = getattr(weight, MAPS_ATTRIBUTE), weight.detach(), 1 + len(RULES[rule].element_states)
        states = self.buffers[1:per_element], self.buffers[per_element:]
        if skip is not None:  # Every table then has no entries, and so no map changes.
            segments = segments.masked_fill(skip, 0)
        setattr(maps, _STEPPER, id(self))
        self._stepped = id(self)
        with observers.exclusive(weight):
            results = dynamic.admit_(maps, entries, scales, segments, layout.spec)
            dynamic.note_indexed(maps)
            with observers.updating(weight, lookups := Sorted(*results[:3])):
                try:
                    dynamic.start_(flat, *states, maps, list(results[3:]), layout.spec, self._initial)
                finally:  # Its warning of refusals may have been made an error.
                    ops.update_(
                        flat, self.buffers, [output_grad, *lookups, *factor], settings, layout.spec, rule, stochastic
                    )
        if skip is not None:
            self.buffers[0][0].add_(skip, alpha=-1)
