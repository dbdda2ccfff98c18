"""The mesh's groups, and the layouts that a script may pass as `mpu` or `mesh_param`."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

import truezero
from support.pool import pooled
from support.training import Stack, close, config, same_weights, seeded, sgd, train, train_plain
from truezero.core.runtime import runtime
from truezero.distributed.mesh import REPLICATE, SHARD
from truezero.errors import ConfigError


@pooled(ranks=4, per_node=2)
def test_groups_follow_the_axes():
    mesh, rank = runtime.new_mesh({REPLICATE: 2, SHARD: 2}), dist.get_rank()
    assert mesh.group((SHARD,)).ranks == [[0, 1], [2, 3]][rank // 2]
    assert mesh.group((REPLICATE,)).ranks == [[0, 2], [1, 3]][rank % 2]
    assert (mesh.data_parallel_size, mesh.data_parallel_rank, mesh.gradient_divisor(8.0)) == (4, rank, 32.0)
    assert (mesh.ranks_per_node((SHARD,)), mesh.ranks_per_node((REPLICATE,))) == (2, 1)


@pooled(ranks=4, per_node=2)
def test_an_axis_splits_into_inner_and_outer_groups():
    mesh, rank = runtime.new_mesh({REPLICATE: 1, SHARD: 4}), dist.get_rank()
    assert mesh.inner_group((SHARD,), 2).ranks == [[0, 1], [2, 3]][rank // 2]
    assert mesh.outer_group((SHARD,), 2).ranks == [[0, 2], [1, 3]][rank % 2]


def mpu(**sizes):
    sizes = {"data_parallel": dist.get_world_size(), "model_parallel": 1} | sizes
    getters = {f"get_{axis}_world_size": lambda size=size: size for axis, size in sizes.items()}
    return SimpleNamespace(get_data_parallel_group=lambda: dist.group.WORLD, **getters)


@pytest.mark.parametrize("argument", ["mpu", "mesh_param"])
@pytest.mark.parametrize("stage", [1, 3])
@pooled(ranks=3)
def test_plain_data_parallelism_trains_as_one_process(stage, argument):
    model, plain, layout = seeded(Stack), seeded(Stack), {argument: mpu() if argument == "mpu" else (3, 1)}
    engine = truezero.initialize(model=model, optimizer=sgd(model), config=config(stage), **layout)[0]
    close(train(engine, range(2)), train_plain(plain, sgd(plain), range(2)))
    same_weights(model, plain)
    assert (engine.mpu, engine.dp_world_size, engine.mp_world_size) == (layout.get("mpu"), 3, 1)


@pooled(ranks=3)
def test_zero_init_takes_a_layout_over_all_ranks():
    with truezero.zero.Init(mpu=mpu(), data_parallel_group=dist.group.WORLD):
        model = seeded(Stack)
    same_weights(model, seeded(Stack), 0)


REFUSED = {
    "no model parallelism": lambda: {"mpu": mpu(model_parallel=3, data_parallel=1)},
    "no pipeline parallelism": lambda: {"mpu": mpu(pipeline_model_parallel=3)},
    "data-parallel size of 2, but the job has 3": lambda: {"mpu": mpu(data_parallel=2)},
    "the job has 3 ranks. Make that their product": lambda: {"mesh_param": (2, 3)},
    "mesh_param gives a data-parallel size of 6": lambda: {"mesh_param": (6, 1)},
    "mesh_param is 3": lambda: {"mesh_param": 3},
}


@pytest.mark.parametrize("words", REFUSED)
@pooled(ranks=3)
def test_other_layouts_are_refused(words):
    with pytest.raises(ConfigError, match=words):
        truezero.initialize(model=Stack(), config=config(3), **REFUSED[words]())


@pooled(ranks=3)
def test_zero_init_refuses_a_group_of_some_ranks():
    group = dist.new_group([0, 1])
    with pytest.raises(ConfigError, match="data_parallel_group gives"):
        truezero.zero.Init(data_parallel_group=group)


@pooled(ranks=3)
def test_layout_attributes_yield_to_the_models_and_can_be_assigned():
    model = Stack()
    model.mp_world_size = 7
    engine = truezero.initialize(model=model, config=config(0))[0]
    engine.dp_world_size = 5
    assert (engine.mp_world_size, engine.dp_world_size) == (7, 5)
