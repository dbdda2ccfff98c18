"""The interface through which features reach the engine."""

import ast
import contextlib
import copy
import gc
import re
from pathlib import Path
from unittest import mock

import truezero
from support.pool import pooled
from support.training import Stack, batch, config, seeded, start, train
from truezero.core.extension import Extension
from truezero.core.runtime import info_of, runtime
from truezero.sharding import hooks

CORE = ("core", "semantics", "sharding", "optim", "plan", "distributed")
FEATURE = re.compile("audit|budget|tuner|preempt|monitor(?!ed_barrier)|background_save", re.IGNORECASE)


class Recorder(Extension):
    def __init__(self, events, name=""):
        self.note = lambda event: events.append(name + event)

    def before_forward(self, args, kwargs):
        self.note("forward")

    def before_backward(self, loss, *, is_share):
        self.note("backward")

    @contextlib.contextmanager
    def around_update(self):
        self.note("update")
        yield
        self.note("updated")

    def after_step(self, learning_rate, samples):
        self.note("step")

    def between_steps(self):
        self.note("between")

    def close(self):
        self.note("close")


class Follower(Extension):
    """Notes whether the module's weights are gathered at each hook."""

    def __init__(self):
        self.gathered = []

    def before_module(self, module, *args):
        self.gathered.append(info_of(next(module.parameters())).flat.is_unsharded)

    before_compute = after_compute = after_module = before_module


@pooled
def test_every_extension_is_asked_for_news_though_an_earlier_one_has_some():
    engine, extensions = start(seeded(Stack), config(3)), [Extension(), Extension()]
    for extension in extensions:
        extension.has_news = mock.Mock(return_value=True)
        engine._sharded.extend(extension)
    train(engine, range(1))
    assert [extension.has_news.call_count for extension in extensions] == [1, 1]


@pooled
def test_hooks_run_in_the_order_of_the_extensions():
    engine, events = start(seeded(Stack), config(3, accumulation=2)), []
    for name in "ab":
        engine._sharded.extend(Recorder(events, f"{name} "))
    train(engine, range(2))
    micro_batch = ["a forward", "b forward", "a backward", "b backward"]
    step = ["a update", "b update", "b updated", "a updated", "a step", "b step", "a between", "b between"]
    assert events == micro_batch * 2 + step


@pooled
def test_a_follower_runs_outside_and_inside_the_all_gather_of_the_original_only():
    engine, follower = start(seeded(Stack), config(3)), Follower()
    engine._sharded.extend(follower)
    hooks.follow(engine.module.blocks[1], follower, compute=True)
    copy.deepcopy(engine.module)(batch(0, 0))
    engine(batch(0, 0))
    assert follower.gathered == [False, True, True, False]


@pooled
def test_deleting_the_engine_closes_its_extensions():
    engine, events = start(model := seeded(Stack), config(3)), []
    engine._sharded.extend(recorder := Recorder(events))
    hooks.follow(model, recorder)
    del engine
    gc.collect()
    assert events == ["close"]
    assert recorder not in runtime.extensions and model not in runtime.followers


def test_the_core_names_no_feature():
    found = set()
    for path in (path for package in CORE for path in Path(truezero.__file__).with_name(package).rglob("*.py")):
        nodes = ast.walk(ast.parse(path.read_text()))
        names = {getattr(node, field, None) for node in nodes for field in ("id", "attr", "name", "arg", "module")}
        found |= {f"{path.name}: {name}" for name in {path.stem, *names} if name and FEATURE.search(name)}
        found |= {path.name} if 'import_module("truezero' in path.read_text() else set()
    assert not found
