"""The wrapper chain keeps its order however links come and go, and a copy of the module gets none of them."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
from torch import nn

from truezero.sharding.chain import Link, Order, bypassed, links, links_in, own_method


class Marking(Link):
    def run(self, marks):
        return self.inner([*marks, self.order.name])


class Observing(Marking):
    order = Order.OBSERVER


class Slicing(Marking):
    order = Order.TOKEN_LAYOUT


class Tiling(Marking):
    order, as_method = Order.TILES, True


def chained(*kinds):
    module = nn.Identity()
    for kind in kinds:
        kind().install(None, module)
    return module


def test_links_run_in_their_order_and_not_in_that_of_installing():
    module = chained(Slicing, Observing, Tiling)
    assert module([]) == [link.order.name for link in links(module)] == ["OBSERVER", "TOKEN_LAYOUT", "TILES"]
    assert own_method(module)([]) == []


def test_a_link_leaves_from_the_middle():
    module = chained(Slicing, Observing, Tiling)
    outer, middle, inner = links(module)
    middle.remove()
    assert links(module) == [outer, inner]
    assert outer.inner([]) == ["TILES"]


def test_links_below_the_wrapper_of_another_library_are_listed_and_removed():
    module = chained(Tiling)
    module.forward = functools.partial(module.forward)
    (hidden,) = links_in(nn.Sequential(module), Tiling)
    hidden.remove()
    assert module([]) == links(module) == []


def test_only_observers_run_in_a_bypass():
    module = chained(Slicing, Observing, Tiling)
    with bypassed(links_in(module)):
        assert module([]) == ["OBSERVER"]
    assert len(module([])) == 3


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["deepcopy", "pickle"]
)
def test_a_copy_has_no_links(duplicate):
    other = duplicate(chained(Slicing, Tiling))
    assert other([]) == links(other) == []


def test_links_do_not_keep_their_module_alive():
    module = weakref.ref(chained(Slicing))
    gc.collect()
    assert module() is None
