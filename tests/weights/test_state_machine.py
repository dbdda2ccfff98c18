"""Steps, evaluation, writes, saves and loads in any order, on 4 ranks with hpZ, beside a plain model.

Hypothesis runs on rank 0 and announces each action, so that a failing sequence can be shrunk.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test
from weights.twins import Twins, noise, other_state, refused, small

from support.training import close, config, masters, on_ranks, squared
from truezero import utils
from truezero.execution.runtime import info_of
from truezero.zero import GatheredParameters

NAMES = [name for name, _ in small().named_parameters()]
WAYS = ["declared", "undeclared", "in_place", "data", "rebind", "load_state_dict", "safe_full", "safe_local", "refused"]


def partly_frozen():
    model = small()
    model.blocks[1][0].requires_grad_(False)
    return model


class Actions:
    """What every rank does."""

    def __init__(self, engine_settings, folder):
        self.settings, self.folder, self.examples = engine_settings, folder, 0

    def begin(self):
        self.examples += 1
        self.twins, self.saved = Twins(self.settings, partly_frozen), None

    def micro_batch(self):
        self.twins.backward()
        self.twins.step()

    def evaluate(self, path_differs):
        """Ranks may use different blocks, and so fill hpZ's cache for weights that they do not hold whole."""
        path = [dist.get_rank() % 2] if path_differs else None
        with torch.inference_mode():
            close(*(squared(model, 0, 0, path=path) for model in (self.twins.engine, self.twins.plain)), 1e-7)

    def write(self, way, name, rank, number):
        twins = self.twins
        param, master = twins.model.get_parameter(name), twins.masters[name]
        values = noise(param, number)

        def half(model):
            model.get_parameter(name).data[::2] = values[::2]

        def gathered(model):
            with GatheredParameters(param, modifier_rank=rank if way == "declared" else None):
                if way == "undeclared" or dist.get_rank() == rank:
                    half(model)

        if way in ("declared", "undeclared"):
            twins.edit(gathered, half)
        elif way == "in_place":
            twins.edit(torch.no_grad()(lambda model: model.get_parameter(name).lerp_(values, 0.5)))
        elif way == "data":
            twins.edit(half)
        elif way == "rebind":
            twins.edit(lambda model: setattr(model.get_parameter(name), "data", values.clone()))
        elif way == "load_state_dict":
            twins.edit(lambda model: model.load_state_dict(other_state(model, number)))
        elif way == "refused":
            with refused(name), GatheredParameters(param):
                if dist.get_rank() == rank:
                    param.data.add_(1)
        else:
            master.copy_(noise(master, number) if param.requires_grad else values)
            if way == "safe_full":
                utils.safe_set_full_fp32_param(param, master)
            else:
                utils.safe_set_local_fp32_param(param, master.view(-1)[info_of(param).piece.in_tensor])
            twins.round_masters()

    def close_window(self):
        while self.twins.engine.micro_steps % self.settings["gradient_accumulation_steps"]:
            self.micro_batch()

    def save(self):
        self.close_window()
        self.twins.engine.save_checkpoint(self.folder / str(self.examples))
        self.saved = copy.deepcopy((self.twins.masters, self.twins.optimizer.state_dict()))

    def load(self):
        saved_masters, optimizer_state = copy.deepcopy(self.saved)
        self.twins.engine.load_checkpoint(self.folder / str(self.examples))
        for name, master in self.twins.masters.items():
            master.copy_(saved_masters[name])
        self.twins.optimizer.load_state_dict(optimizer_state)
        self.twins.optimizer.zero_grad()
        self.twins.round_masters()

    def follow(self, order=None):
        """Carry out what rank 0 orders, and compare. Returns False at the end."""
        message = [order]
        dist.broadcast_object_list(message)
        if message[0] is None:
            return False
        (action, *arguments), failure = message[0], None
        try:
            getattr(self, action)(*arguments)
            with torch.no_grad():  # Before reading the masters, which would settle any edit.
                losses = [squared(model, dist.get_rank(), 0) for model in (self.twins.engine, self.twins.plain)]
            close(masters(self.twins.model), self.twins.masters, 0)
            close(*losses, 1e-7)
        except AssertionError as error:
            failure = f"rank {dist.get_rank()}: {error}"
        failures = [None] * dist.get_world_size()
        dist.all_gather_object(failures, failure)
        assert dist.get_rank() or not any(failures), failures
        return True


def explore(actions, number, examples, steps):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            actions.follow(["begin"])

        @rule(count=st.integers(1, 2))
        def train(self, count):
            for _ in range(count):
                actions.follow(["micro_batch"])

        @rule(path_differs=st.booleans())
        def evaluate(self, path_differs):
            actions.follow(["evaluate", path_differs])

        @rule(ways=st.permutations(WAYS), name=st.sampled_from(NAMES), rank=st.integers(0, 3), draw=st.integers(0, 99))
        def write(self, ways, name, rank, draw):
            for at, way in enumerate(ways[:2]):
                actions.follow(["write", way, name, rank, draw + at])

        @rule()
        def save(self):
            actions.follow(["save"])

        @precondition(lambda self: actions.saved)
        @rule()
        def load(self):
            actions.follow(["load"])

    limits = {"max_examples": examples, "stateful_step_count": steps, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(seed(number)(Machine), settings=settings(deadline=None, database=None, **limits))
    actions.follow(None)


@pytest.mark.parametrize(
    ("precision", "reuse_distance", "examples", "steps"),
    [
        ("bf16", 0, 3, 12),
        pytest.param(None, 0, 10, 25, marks=pytest.mark.slow),
        pytest.param("fp16", 10**9, 10, 25, marks=pytest.mark.slow),
    ],
)
def test_any_sequence_equals_the_plain_model(tmp_path, precision, reuse_distance, examples, steps):
    def run():
        zero = {"zero_hpz_partition_size": 2, "stage3_max_reuse_distance": reuse_distance}
        actions = Actions(config(3, accumulation=2, precision=precision, **zero), tmp_path)
        if dist.get_rank() == 0:
            explore(actions, 0, examples, steps)
        else:
            while actions.follow():
                pass

    on_ranks(run, 4, per_node=2, seconds=900)
