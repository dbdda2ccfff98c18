"""Which steps are audited, what is reported, and what is left behind."""

import copy
import gc
import inspect
import operator
import re
import runpy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from support import auditing
from support.auditing import Net, audited, report
from support.pool import pooled
from support.training import config, on_ranks, seeded, squared, start, train
from truezero import torch_private
from truezero.errors import UsageError
from truezero.features.audit.autograd_patches import around_autograd


def audited_steps(folder):
    return [step["step"] for step in report(folder)["steps"]]


def traces(model):
    """Everything that an audited step attaches to."""
    hooks = torch.autograd.graph.saved_tensors_hooks
    return (
        [torch_private.calls_through(module) for module in model.modules()],
        [len(param._backward_hooks or ()) for param in model.parameters()],
        (hooks.__enter__, torch.autograd._engine_run_backward, torch.autograd.function.BackwardCFunction.__init__),
    )


@pooled
def test_first_steps_every_nth_and_those_after_a_load_or_an_edit(tmp_path):
    model = seeded(Net)
    engine = start(model, audited(config(3, accumulation=2), tmp_path, first_steps=1, every=9))
    train(engine, range(4))
    engine.save_checkpoint(tmp_path)
    train(engine, range(4, 9))
    engine.load_checkpoint(tmp_path)  # In the middle of a window, and back to after step 2.
    train(engine, range(4))
    with truezero.zero.GatheredParameters(model.head.bias, modifier_rank=0):
        model.head.bias.data.zero_()
    train(engine, range(10))
    assert audited_steps(tmp_path) == [1, 3, 5, 9]


@pooled
def test_gradients_loaded_into_an_audited_step_count(tmp_path):
    engine = start(seeded(Net), audited(config(3, accumulation=2), tmp_path, first_steps=1))
    train(engine, range(1))
    engine.save_checkpoint(tmp_path)
    engine.load_checkpoint(tmp_path)
    train(engine, range(1, 2))
    assert audited_steps(tmp_path) == [1]


@pooled
def test_an_edit_below_stage_3_is_audited_before_and_after_it_is_settled(tmp_path):
    engine = start(seeded(Net), audited(config(1), tmp_path, first_steps=0))
    train(engine, range(1))
    engine.module.head.weight.data.mul_(2)
    train(engine, range(3))
    assert audited_steps(tmp_path) == [2, 3]


@pooled
def test_steps_that_overflow_do_not_count(tmp_path):
    engine = start(seeded(Net), audited(config(2, precision="fp16"), tmp_path, first_steps=1))
    train(engine, range(3), lambda *args: squared(*args) * (1e9 if args[1:] == (1, 0) else 1))
    assert (audited_steps(tmp_path), auditing.findings(tmp_path)) == ([1, 2], [])


def test_the_launchers_switch_prints_a_table_and_writes_the_default_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    on_ranks(lambda: train(start(seeded(Net), config(3)), range(3)), env={"TRUEZERO_AUDIT": "1"})
    printed = capfd.readouterr().err
    assert [printed.count(f"Audit of step {step}: passed") for step in (1, 2, 3)] == [1, 1, 0]
    assert "  learning       ok       16 parameters moved\n" in printed
    assert '"passed": true' in (tmp_path / "truezero-audit.json").read_text()


def test_a_report_that_cannot_be_written_only_warns(tmp_path, capfd):
    (tmp_path / "file").touch()
    on_ranks(lambda: train(start(seeded(Net), audited(config(2), tmp_path / "file")), range(2)), 1)
    assert capfd.readouterr().err.count("Set audit.output to another file") == 1


@pooled
def test_an_audit_on_some_ranks_only_is_refused(tmp_path):
    with pytest.raises(UsageError, match="audit"):
        start(seeded(Net), audited(config(2), tmp_path) if dist.get_rank() else config(2))


def model_under_an_engine():
    """With no audit, so only the engine's own patches are in place."""
    return start(seeded(Net), config(2)).module


@pooled(ranks=1)
def test_nothing_stays_attached_after_the_audited_steps(tmp_path):
    model = model_under_an_engine()
    before = traces(model)
    engine = start(model, audited(config(2), tmp_path))
    assert traces(model) != before
    train(engine, range(2))
    assert traces(model) == before


@pooled(ranks=1)
def test_nothing_is_attached_to_a_copy_of_the_model(tmp_path):
    engine = start(seeded(Net), audited(config(2), tmp_path))
    assert not any(traces(copy.deepcopy(engine.module))[0])


@pooled(ranks=1)
def test_nothing_stays_attached_after_the_engine_is_dropped(tmp_path):
    model = model_under_an_engine()
    before = traces(model)
    engine = start(model, audited(config(2), tmp_path))
    sharded = weakref.ref(engine._sharded)
    del engine
    gc.collect()
    assert (sharded(), traces(model)) == (None, before)


def test_torch_still_marks_compiled_functions_as_expected():
    def backend(graph, inputs):
        return graph

    module = nn.Linear(2, 2)
    module.compile(backend=backend)
    original, _ = torch_private.compiled_from(torch_private.calls_through(module))
    assert inspect.unwrap(original) == torch_private.uncompiled_call(module)
    assert torch_private.compiled_from(torch.compile(module, backend=backend).forward) is not None
    assert torch_private.compiled_from(torch.compile(squared, backend=backend))[1].compiler_fn is backend
    assert torch_private.compiled_from(torch.compiler.disable(squared)) is None
    assert torch_private.compiled_from(squared) is None


@pytest.mark.parametrize("inherited", [False, True])
def test_custom_functions_are_seen_through_an_earlier_alias_and_left_as_they_were(inherited):
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda x: 2 * x)
        setup_context = staticmethod(lambda ctx, inputs, output: None)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    def run_forward(proceed, cls, node, args, kwargs):
        seen.append(node)
        return proceed(*args, **kwargs)

    function = type("Heir", (Twice,), {}) if inherited else Twice
    twice, members, seen = function.apply, dict(vars(function)), []
    x = torch.ones(1, requires_grad=True)
    with around_autograd({threading.get_ident()}, run_forward, operator.call, operator.call):
        ThreadPoolExecutor(1).submit(lambda: twice(torch.ones(1, requires_grad=True)).backward()).result()
        result = twice(x)
        twice(x.detach())
        with torch.no_grad():
            twice(x)
        result.backward()
    twice(x)
    assert seen == [result.grad_fn, None, None]
    assert x.grad == 2 and vars(function) == members


def test_the_example(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    on_ranks(lambda: runpy.run_path(str(Path(__file__).parents[2] / "examples" / "silently_wrong.py")), 1)
    printed = capfd.readouterr().out
    assert re.search(r"loss is (\S+) with the checkpoint and \1 without,\n.* off by \d\d+%", printed)
    assert "recomputation: step 1, rank 0, module 0\n" in printed
    assert "generator of its own" in printed
