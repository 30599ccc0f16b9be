"""Drawn sequences of what a trainer does to an optimizer, beside the fp64 reference."""

import copy

import torch
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)
from rig import build, each_kind_and_muon, rig_for
from strategies import DENSE, around, drawn, dtypes, evenly, examples, layouts, seeds
from support import Guarded, exact
from test_checkpoints import through_a_file

places = evenly(0, 59)  # taken modulo the number of params or groups
rates = st.sampled_from([2**-4, 2**-5, 2**-6])  # which a capturable lr holds exactly
shapes = st.tuples(evenly(1, 70) | around([512, 1024, 4096, 16384])) | st.tuples(
    evenly(1, 40), evenly(1, 40)
)
well_conditioned = st.tuples(evenly(40, 130), evenly(1, 9)) | st.tuples(
    evenly(1, 9), evenly(40, 130)
)


class Training(RuleBasedStateMachine):
    def __init__(self, kind, device):
        super().__init__()
        self.kind, self.device, self.guarded = kind, device, Guarded()

    def new_params(self, data):
        kinds = st.tuples(well_conditioned if self.kind == "Muon" else shapes, self.dtypes, layouts)
        return [
            drawn(shape, self.device, dtype, layout, self.guarded)
            for shape, dtype, layout in data.draw(st.lists(kinds, min_size=1, max_size=3))
        ]

    def param(self, place):
        return self.rig.params[place % len(self.rig.params)]

    def groups(self, place):
        """One of our groups, and the reference's."""
        return [
            o.param_groups[place % len(o.param_groups)]
            for o in (self.rig.optimizer, self.rig.reference)
        ]

    @initialize(
        data=st.data(), limit=st.sampled_from([None, 3.0]), capturable=st.booleans(), seed=seeds
    )
    def start(self, data, limit, capturable, seed):
        torch.manual_seed(seed)
        # A norm over narrower gradients is too coarse for an fp64 param's tolerance.
        self.dtypes = dtypes if limit is None else dtypes.filter(lambda d: d != torch.float64)
        self.options = dict(lr=2**-4, max_grad_norm=limit, capturable=capturable)
        if self.kind == "Adagrad":
            # With L2 decay the gradient can cancel, and its rounding is then amplified by 1 / eps.
            self.options["eps"] = 0.5
        self.rig = rig_for(self.kind, self.device, self.new_params(data), **self.options)
        self.rig.run(data.draw(evenly(0, 1)))

    def step(self, absent=(), layout=DENSE):
        for i, p in enumerate(self.rig.params):
            p.grad = (
                None if i in absent else drawn(p.shape, self.device, p.dtype, layout, self.guarded)
            )
        self.rig.step()

    # Each change is followed by a step, or most would be undone before one saw them.
    @rule(absent=st.sets(evenly(0, 5)), layout=layouts)
    def leave_gradients_out(self, absent, layout):
        self.step(absent, layout)
        self.rig.check()

    @rule(set_to_none=st.booleans())
    def zero_grad(self, set_to_none):
        self.rig.optimizer.zero_grad(set_to_none)
        self.rig.step()

    @precondition(lambda self: len(self.rig.params) < 6)
    @rule(data=st.data(), lr=rates)
    def add_param_group(self, data, lr):
        group = {"params": self.new_params(data), "lr": lr}
        self.rig.mirror_group(group)
        self.rig.optimizer.add_param_group(group)
        self.step()

    @rule(place=places, lr=rates, weight_decay=st.sampled_from([0, 0.1, 0.3]))
    def edit_options(self, place, lr, weight_decay):
        for group in self.groups(place):
            if torch.is_tensor(group.get("lr")):
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
            group["weight_decay"] = weight_decay
        self.step()

    @rule(place=places)
    def reverse_a_group(self, place):
        for group in self.groups(place):
            group["params"].reverse()
        self.step()

    @rule(afresh=st.booleans())
    def save_and_load(self, afresh):
        saved = through_a_file(self.rig.optimizer.state_dict())
        if afresh:
            groups = [{"params": group["params"]} for group in self.rig.optimizer.param_groups]
            self.rig.optimizer = build(self.kind, groups, **self.options)
        self.rig.optimizer.load_state_dict(saved)
        self.step()

    @rule()
    def go_on_with_a_copy(self):
        self.rig = copy.deepcopy(self.rig)
        self.step()

    @rule(place=places, layout=layouts)
    def move_a_param(self, place, layout):
        p = self.param(place)
        p.data = layout(p.data, self.guarded)
        self.step()

    @rule(place=places, layout=layouts)
    def move_its_state(self, place, layout):
        state = self.rig.optimizer.state.get(self.param(place), {})
        state.update({k: layout(v, self.guarded) for k, v in state.items() if v.dim()})
        self.step()

    @rule(place=places)
    def drop_its_state(self, place):
        p = self.param(place)
        self.rig.check()
        self.rig.optimizer.state.pop(p, None)
        self.rig.reference.state.pop(self.rig.twin(p), None)
        self.rig.twin(p).copy_(exact(p))  # the master has gone with the rest
        self.step()

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.check()
            self.guarded.check()


@each_kind_and_muon
def test_any_sequence_of_calls(device, kind):
    run_state_machine_as_test(
        lambda: Training(kind, device), settings=examples(10, stateful_step_count=12)
    )
