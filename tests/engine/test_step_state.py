"""The phases of a step, and what a checkpoint holds of them."""

import pytest
import torch
import torch.distributed as dist

from support.pool import pooled
from support.training import Stack, config, seeded, squared, start
from truezero.core.step_state import StepState, StepStatus
from truezero.errors import UsageError


@pooled
def test_an_engine_goes_through_the_phases():
    engine, seen = start(seeded(Stack), config(2, accumulation=2)), []
    state, updater = engine._sharded.step_state, engine.optimizer.updater
    update = updater.update
    updater.update = lambda *args: seen.append(state.status.name) or update(*args)
    for step in range(2):
        engine.backward(squared(engine, dist.get_rank(), step))
        seen.append(state.status.name)
        engine.step()
        seen.append(state.status.name)
    assert seen == ["ACCUMULATING", "ACCUMULATING", "DUE", "UPDATING", "IDLE"]


def test_the_phase_follows_a_boundary_that_is_set_after_backward():
    state = StepState(4)
    state.end_backward()
    state.force_boundary(True)
    assert state.status is StepStatus.DUE
    state.force_boundary(False)
    assert state.status is StepStatus.ACCUMULATING


def test_an_error_before_the_masters_change_leaves_the_update_due():
    state = StepState(1)
    state.end_backward()
    with pytest.raises(KeyError), state.update():
        raise KeyError
    assert (state.status, state.steps) == (StepStatus.DUE, 0)


def test_only_a_recovery_ends_a_failure():
    state = StepState(1)
    with pytest.raises(KeyError), state.update(), state.changing_masters():
        raise KeyError("lost")
    state.end_backward()
    state.resume(StepState(1).saved(), keeps_window=True, has_gradients=False)
    with pytest.raises(UsageError, match="half done, because of KeyError: 'lost'"):
        state.begin_forward()
    state.recover()
    assert state.status is StepStatus.IDLE


@pytest.mark.parametrize("transition", ["recover", "saved"])
def test_a_transition_from_the_wrong_phase_raises(transition):
    state = StepState(1)
    with pytest.raises(AssertionError, match="is UPDATING, not"), state.update():
        getattr(state, transition)()


def test_a_state_that_was_saved_with_an_update_due_resumes_with_it():
    state, resumed = StepState(2), StepState(2)
    state.end_backward()
    state.end_step(updated=False)
    state.end_backward()
    resumed.resume(state.saved(), keeps_window=True, has_gradients=True)
    assert (resumed.status, resumed.micro_steps, resumed.owed_step) == (StepStatus.DUE, 1, True)


@pooled
def test_a_backward_pass_inside_the_optimizers_step_is_refused():
    model = seeded(Stack)

    class Twice(torch.optim.SGD):
        def step(self):
            with torch.enable_grad():
                model.head.weight.sum().backward()
            super().step()

    engine = start(model, config(1), lambda model: Twice(model.parameters(), 0.1))
    engine.backward(squared(engine, dist.get_rank(), 0))
    with pytest.raises(UsageError, match=r"inside the optimizer's step"):
        engine.step()
