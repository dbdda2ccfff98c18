import collections
import dataclasses
import datetime
import enum
import json
import math
import os
import pickle
import random
import threading
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from truezero.checkpoint import codec
from truezero.errors import CheckpointError


class Phase(enum.StrEnum):
    FIT = "fit"


@dataclasses.dataclass
class Options:
    rate: float = 0.1


@dataclasses.dataclass(frozen=True, slots=True)
class Recipe:
    options: Options
    phase: Phase


@dataclasses.dataclass
class Noisy:
    def __post_init__(self):
        print("constructed")

    def __setattr__(self, name, value):
        print("set")

    level = property(None, lambda self, value: print("setter"))


def round_trip(value):
    return codec.decode(codec.encode(value, "client_state"), "client_state")


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**80, -0.0, math.inf, math.nan, "caf\xe9 \udc80", 1 + 2j, b"\x00\xff", b"", bytearray(b"x")),
        *([1, (2, [3])], {4}, frozenset("a"), range(1, 9, 2), collections.deque([1], maxlen=3), random.getstate()),
        *({1: "int", "1": "str", (1, 2): None}, collections.OrderedDict(b=1, a=2), collections.Counter({30: 1})),
        *(collections.defaultdict(list, a=[1]), Namespace(lr=0.1, out=Path("runs/a")), Phase.FIT),
        *(datetime.datetime(2020, 1, 2, 3, 4), datetime.date(2020, 1, 2), datetime.timedelta(1, 2, 3)),
        *(torch.bfloat16, torch.device("cuda", 1), torch.Size([2, 3]), np.float32(0.1), np.float64(2), np.bool_(1)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_come_back_with_their_types(value):
    assert repr(round_trip({"key": value})["key"]) == repr(value)


def test_tensors_and_arrays_come_back_writable():
    base = torch.arange(12.0).view(3, 4)
    tensors = [base, base.t(), base[1], torch.tensor(math.inf), torch.empty(0, 2), base.bfloat16(), base > 3]
    arrays = [np.random.get_state()[1], np.arange(6).reshape(2, 3).T, np.empty((0, 2)), np.array(["ab", "c"])]
    got_tensors, got_arrays = round_trip([tensors, arrays])
    torch.testing.assert_close(got_tensors, tensors, rtol=0, atol=0)
    for got, want in zip(got_arrays, arrays, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
        assert got.flags.writeable


def test_a_subclass_of_dict_or_str_comes_back_as_the_plain_type():
    class AttributeDict(dict):
        pass

    assert round_trip(AttributeDict(version=torch.__version__)) == {"version": str(torch.__version__)}


@pytest.mark.parametrize("value", [object(), Options, len, np.array([None]), torch.eye(2).to_sparse()], ids=type)
def test_what_would_need_code_is_refused_with_its_place(value):
    with pytest.raises(CheckpointError, match=r"cannot hold client_state\['callbacks'\]\[1\], of type"):
        codec.encode({"callbacks": [0, value]}, "client_state")


@pytest.mark.parametrize("value", [Options(0.5), Recipe(Options(), Phase.FIT)], ids=type)
def test_a_dataclass_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_dataclass_that_cannot_be_found_comes_back_as_a_dict():
    @dataclasses.dataclass
    class Local:
        options: Options

    assert round_trip(Local(Options())) == {"options": Options()}


def test_a_refusal_names_the_field_of_a_dataclass():
    with pytest.raises(CheckpointError, match=r"cannot hold client_state\[0\]\.rate, of type"):
        codec.encode([Options(len)], "client_state")


@pytest.mark.parametrize("name", ["LlamaConfig", "CLIPConfig", "GenerationConfig"])
def test_a_config_of_transformers_comes_back(name):
    config = getattr(pytest.importorskip("transformers"), name)(dtype=torch.bfloat16, id2label={0: "no", 1: "yes"})
    got = round_trip(config)
    assert type(got) is type(config)
    assert got.to_dict() == config.to_dict()


@dataclasses.dataclass
class Login:
    user: str
    token: str = ""

    def __getstate__(self):
        return {"user": self.user}


class Masked(Login):
    def __getstate__(self):
        return vars(self) | {"token": None}


class Reduced(Login):
    def __reduce__(self):
        return Reduced, (self.user,)


class Renamed(Login):
    def __getstate__(self):
        return {"name": self.user.upper()}

    def __setstate__(self, state):
        self.user = state["name"].lower()


class Reconnecting(Login):
    def __setstate__(self, state):
        vars(self).update(state, token=os.environ["TEST_TOKEN"], lock=threading.Lock())


@pytest.mark.parametrize("kind", [Login, Masked, Reduced, Renamed])
def test_an_object_keeps_what_its_pickle_keeps(kind):
    value = kind("ann", "hunter2")
    assert b"hunter2" not in codec.encode(value, "client_state")
    assert vars(round_trip(value)) == vars(pickle.loads(pickle.dumps(value)))


def test_what_setstate_fetches_again_is_not_stored(monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    assert vars(round_trip(Reconnecting("ann", "hunter2"))) == {"user": "ann"}


@pytest.mark.parametrize(
    ("text", "later"),
    [
        ("${oc.env:TEST_TOKEN}", "8642"),
        ("${oc.env:TEST_TOKEN,none}", "8642"),
        ("${login.token}", "8642"),
        ("${host}/${login.token}", "here/8642"),
        ("${oc.decode:${oc.env:TEST_TOKEN}}", 8642),
        ("${oc.decode:${login.token}}", 8642),
        ("${login}", {"token": "8642"}),
    ],
)
def test_a_hydra_config_keeps_its_variables_unresolved(monkeypatch, text, later):
    api = pytest.importorskip("omegaconf").OmegaConf
    monkeypatch.setenv("TEST_TOKEN", "9753197531")
    root = api.create({"host": "here", "login": {"token": "${oc.env:TEST_TOKEN}"}, "saved": {"key": text}})
    data = codec.encode(root.saved, "client_state")
    assert b"9753197531" not in data
    monkeypatch.setenv("TEST_TOKEN", "8642")
    assert codec.decode(data, "client_state").key == later


@pytest.mark.parametrize("text", ["${oc.select:a,1}", "${oc.env:NONE,${oc.select:a,1}}", "${oc.decode:'1'}"])
def test_no_resolver_but_that_of_variables_comes_back_live(text):
    pytest.importorskip("omegaconf")
    tree = ["omegaconf", [["list", [["oc.env", text]]], None, None]]
    assert codec.decode(forged(tree), "client_state")[0] == text


@pytest.mark.parametrize("text", ["${vault:key}", "${login.token}", "${oc.decode:${vault:key}}", "${oc.select:.token}"])
@pytest.mark.filterwarnings("ignore:register_new_resolver")
def test_a_save_calls_no_resolver_of_the_scripts(text):
    api, calls = pytest.importorskip("omegaconf").OmegaConf, []
    api.register_new_resolver("vault", lambda name: calls.append(name) or "hunter2", replace=True)
    saved = {"key": text, "token": "${vault:key}", "width": "${oc.select:width,1}"}
    root = api.create({"width": 7, "login": {"token": "${vault:key}"}, "saved": saved})
    assert api.to_container(round_trip(root.saved), resolve=True) == saved | {"width": 7} and not calls
    assert root.saved.token == "hunter2"


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(CheckpointError, match="contains itself"):
        codec.encode(loop, "client_state")


def forged(tree):
    return safetensors.torch.save({"tree": codec.bytes_tensor(json.dumps(tree).encode()), "0": torch.zeros(8).byte()})


@pytest.mark.parametrize("tree", [["eval", "1"], ["ndarray", ["|O", [1], "0"]], ["defaultdict", ["print", []]], []])
def test_a_forged_tree_is_refused(tree):
    with pytest.raises(CheckpointError, match="client_state cannot be read"):
        codec.decode(forged(tree), "client_state")


def test_an_enum_never_imports_or_calls_what_it_names(capsys):
    assert codec.decode(forged(["enum", ["builtins", "print", "hello"]]), "client_state") == "hello"
    assert codec.decode(forged(["enum", ["this", "s", 3]]), "client_state") == 3
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("name", [["builtins", "print"], ["this", "s"], ["argparse", "Action"]])
def test_a_record_of_another_class_is_plain_data(name, capsys):
    assert codec.decode(forged(["record", [*name, {"a": 1}]]), "client_state") == {"a": 1}
    assert capsys.readouterr().out == ""


def test_a_record_runs_no_code_of_its_class(capsys):
    got = codec.decode(forged(["record", [__name__, "Noisy", {"level": 1}]]), "client_state")
    assert (type(got), vars(got)) == (Noisy, {"level": 1})
    assert capsys.readouterr().out == ""


def test_no_class_but_a_container_of_omegaconf_comes_back():
    assert codec.decode(forged(["omegaconf class", "OmegaConf"]), "client_state") == "OmegaConf"
