"""The alias is imported in forked ranks only, so that no other test sees it."""

import argparse
import importlib
import importlib.metadata
import importlib.util
import operator
import os
import subprocess
import sys
import types

import pytest
import torch

import truezero
from support.ranks import run_ranks
from truezero.compat import alias, modules, on_import
from truezero.errors import UsageError

# What transformers, accelerate, peft, trl and lightning reach for.
LIBRARY_NAMES = """
    initialize init_distributed DeepSpeedEngine runtime.engine.DeepSpeedEngine
    get_accelerator accelerator.get_accelerator
    comm.is_initialized comm.init_distributed comm.get_rank utils.logger utils.logging.logger checkpointing.configure
    runtime.lr_schedules.VALID_LR_SCHEDULES checkpoint.utils.clone_tensors_for_torch_save
    launcher.runner.DEEPSPEED_ENVIRONMENT_NAME zero.Init zero.GatheredParameters zero.register_external_parameter
    runtime.zero.partition_parameters.ZeroParamStatus utils.set_z3_leaf_modules utils.safe_get_full_grad
    runtime.zero.partition_parameters.zero_wrapper_for_fp_tensor_constructor runtime.base_optimizer.DeepSpeedOptimizer
    ops.adam.DeepSpeedCPUAdam ops.adagrad.DeepSpeedCPUAdagrad ops.lion.DeepSpeedCPULion
    utils.zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint utils.zero_to_fp32.get_optim_files
    utils.zero_to_fp32.get_model_state_file
"""


def with_alias(function, ranks=1):
    def rank():
        sys.path.insert(0, str(alias.SITE))
        return function(importlib.import_module("deepspeed"))

    return run_ranks(rank, ranks)


def test_every_path_imports_and_nothing_exists_twice():
    def check(deepspeed):
        assert deepspeed.__version__ == importlib.metadata.version("deepspeed") == "0.20.3+truezero"
        assert importlib.util.find_spec("deepspeed") is not None
        operator.attrgetter(*LIBRARY_NAMES.split())(deepspeed)
        seen = {}
        for path in modules.MODULES:
            module = importlib.import_module(f"deepspeed.{path}".rstrip("."))
            for name in set(module.__all__) - {"configure"}:  # Checkpointing and comm each have their own.
                assert seen.setdefault(name, getattr(module, name)) is getattr(module, name), f"{path}.{name}"
        assert deepspeed.DeepSpeedEngine is truezero.DeepSpeedEngine and deepspeed.zero.Init is truezero.zero.Init
        assert not {"transformers", "accelerate"} & (set(sys.modules) - loaded)

    loaded = set(sys.modules)
    with_alias(check)


def test_truezero_itself_has_the_names():
    def check():
        assert truezero.comm.get_world_size() == 1 and truezero.get_accelerator().device_name() == "cpu"
        assert importlib.import_module("truezero.ops.adam").FusedAdam is truezero.ops.adam.FusedAdam
        assert not hasattr(truezero, "nonsense") and importlib.util.find_spec("truezero.nonsense") is None
        with pytest.raises(AttributeError, match="pipeline parallelism"):
            truezero.pipe  # noqa: B018

    run_ranks(check, 1)


@pytest.mark.slow
def test_a_deep_path_can_be_the_first_import():
    script = """
from truezero.ops.adam import FusedAdam
import torch, truezero
with truezero.zero.Init():
    layer = torch.nn.Linear(2, 2)
assert layer.weight.ds_numel == 4
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_real_deepspeed_in_the_same_process_is_left_alone():
    def check():
        sys.modules["deepspeed"] = types.ModuleType("deepspeed")
        sys.modules["deepspeed"].__path__ = []
        assert importlib.util.find_spec("deepspeed.comm") is None

    run_ranks(check, 1)


def beside_another_deepspeed(folder, script, **env):
    (folder / "deepspeed").mkdir()
    (folder / "deepspeed/__init__.py").write_text("__version__ = 'real'\ndef initialize(): print('real')")
    env = os.environ | env | {"PYTHONPATH": os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])}
    return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)


def test_importing_truezero_shadows_an_installed_deepspeed(tmp_path):
    script = """
import importlib.metadata, importlib.util, truezero
print(importlib.util.find_spec("deepspeed").origin, importlib.metadata.version("deepspeed"))
"""
    found = beside_another_deepspeed(tmp_path, script).stdout
    assert found == f"{alias.SITE / 'deepspeed/__init__.py'} {alias.__version__}\n"


def test_a_deepspeed_that_was_imported_first_does_not_train(tmp_path):
    done = beside_another_deepspeed(tmp_path, "import deepspeed, truezero; deepspeed.initialize()")
    assert done.stdout == "" and "UsageError: DeepSpeed itself was imported before truezero" in done.stderr


def test_a_process_can_ask_for_both_libraries(tmp_path):
    done = beside_another_deepspeed(tmp_path, "import truezero, deepspeed; deepspeed.initialize()", TRUEZERO_ALIAS="0")
    assert done.stdout == "real\n"


def test_what_we_lack_says_so():
    def check(deepspeed):
        for statement, words in [
            ("from deepspeed.pipe import PipelineModule", "no pipeline parallelism"),
            ("from deepspeed import moe", "set `expert_parallel`"),
            ("import deepspeed.moe.layer", "set `expert_parallel`"),
            ("from deepspeed.sequence.fpdt_layer import X", "no FPDT"),
            ("from deepspeed.ops.op_builder import CPUAdamBuilder", "nothing to build"),
            ("from deepspeed.runtime.zero import linear", "truezero does not provide"),
            ("from deepspeed.utils import nonsense", "deepspeed.utils.nonsense is not available"),
        ]:
            with pytest.raises(ImportError, match=words):
                exec(statement)
        for name, words in [
            ("init_inference", "inference"),
            ("tp_model_init", "tensor"),
            ("PipelineModule", "pipeline"),
        ]:
            with pytest.raises(UsageError, match=f"truezero has no {words}"):
                getattr(deepspeed, name)(torch.nn.Linear(1, 1), tp_size=2)
        assert not hasattr(deepspeed, "moe") and not isinstance(torch.nn.Linear(1, 1), deepspeed.PipelineEngine)

    with_alias(check)


def test_comm():
    def check(deepspeed):
        comm, rank = deepspeed.comm, deepspeed.comm.get_rank()
        mine, both, summed = torch.tensor([rank + 1.0]), torch.zeros(2), torch.zeros(1)
        comm.all_gather_into_tensor(both, mine)
        comm.reduce_scatter_tensor(summed, both)
        comm.all_reduce(mine, op=comm.ReduceOp.MAX)
        assert (comm.get_all_ranks_from_group(), comm.get_global_rank(None, 1)) == ([0, 1], 1)
        return comm.get_local_rank(), both.tolist(), summed.item(), mine.item()

    assert with_alias(check, 2) == [(0, [1, 2], 2, 2), (1, [1, 2], 4, 2)]


def test_helpers_for_native_scripts():
    def check(deepspeed):
        device = deepspeed.get_accelerator()
        device.set_device(0), device.synchronize(), device.empty_cache(), device.manual_seed_all(3)
        assert torch.ones(1).to(device.current_device()).device.type == device.current_device_name() == "cpu"
        assert (device.communication_backend_name(), device.initial_seed()) == ("gloo", 3)
        assert 0 < device.memory_allocated() < device.total_memory()

        with deepspeed.OnDevice(torch.bfloat16, "meta"):
            weight = torch.nn.Linear(2, 2).weight
        assert (weight.is_meta, weight.dtype, torch.ones(1).dtype) == (True, torch.bfloat16, torch.float32)

        args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", "a.json"])
        assert vars(args) == {"deepspeed": False, "deepspeed_config": "a.json"}

        flat = torch.arange(4.0)
        clones = deepspeed.checkpoint.utils.clone_tensors_for_torch_save(
            {"a": flat[:2], "tied": flat[:2], "b": [flat[2:]]}
        )
        assert clones["a"] is clones["tied"] and clones["b"][0].tolist() == [2, 3]
        assert clones["a"].untyped_storage().nbytes() == 8

    with_alias(check)


@pytest.mark.parametrize("stage", [2, 3])
def test_parameter_attributes_follow_the_engine(stage):
    def check(deepspeed):
        model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Linear(3, 3))
        weight, status = model[0].weight, deepspeed.zero.ZeroParamStatus
        assert not hasattr(weight, "ds_id")
        zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "optimizer": {"type": "Adam"}}
        engine, *_ = deepspeed.initialize(model=model, config=config)
        assert hasattr(weight, "ds_id") == (stage == 3)
        if stage == 2:
            return 0
        assert len({param.ds_id for param in engine.parameters()}) == 4
        assert (weight.ds_numel, weight.ds_shape, weight.ds_status) == (15, (3, 5), status.NOT_AVAILABLE)
        with deepspeed.zero.GatheredParameters(weight):
            assert weight.ds_status == status.AVAILABLE
        assert not [name for name in vars(weight) if name.startswith("ds_")]
        assert weight.ds_tensor.numel() == weight.partition_numel()
        return weight.partition_numel()

    assert with_alias(check, 2) == ([8, 8] if stage == 3 else [0, 0])


COMPILING_SCRIPT = """
import deepspeed, torch

graphs = []
model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(2)))
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_batch_size": 1, "zero_optimization": zero, "optimizer": {"type": "Adam"}}
engine, *_ = deepspeed.initialize(model=model, config=config)
engine.compile(backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
engine.backward(engine(torch.ones(1, 4, requires_grad=True)).sum())
engine.step()
assert len(graphs) == 1, graphs
"""


def test_the_compiler_works_under_the_alias():
    """In a new process, since the compiler surveys the attributes of tensors only once."""
    script = f"import sys; sys.path.insert(0, {str(alias.SITE)!r})" + COMPILING_SCRIPT
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_plain_tensor_has_a_status_in_an_engines_backward_or_if_given_one():
    def check(deepspeed):
        engine = deepspeed.initialize(model=torch.nn.Linear(2, 2), config={"train_micro_batch_size_per_gpu": 1})[0]
        status, tensor, seen = deepspeed.zero.ZeroParamStatus, torch.ones(1, requires_grad=True), []
        tensor.register_hook(lambda gradient: seen.append(getattr(gradient, "ds_status", None)))
        engine.backward(tensor * 2)
        tensor.backward()
        assert seen == [status.AVAILABLE, None] and not hasattr(tensor, "ds_status")
        tensor.ds_status = status.INFLIGHT
        assert tensor.ds_status == status.INFLIGHT
        del tensor.ds_status
        assert not hasattr(tensor, "ds_status")
        with pytest.raises(AttributeError):
            del tensor.ds_status

    with_alias(check)


def test_a_library_too_old_to_adapt_is_named():
    with pytest.raises(UsageError, match=r"this release of transformers .* 5\.6 or later"):
        on_import._adapt(types.ModuleType("transformers.trainer_utils"))
