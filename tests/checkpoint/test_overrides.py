"""What a script has set while it ran holds after a resume."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import truezero
from scripts.optimizers import Lookahead
from support.pool import pooled
from support.training import Stack, config, same_weights, seeded, sgd, squared, start, train, train_plain
from truezero.errors import CheckpointError


def resumed(engine, folder, settings, **options):
    engine.save_checkpoint(folder)
    (other := start(seeded(Stack, 1), settings)).load_checkpoint(folder, **options)
    return other


@pooled
def test_a_ramped_batch_resumes_in_mid_accumulation(tmp_path):
    engine, plain = start(seeded(Stack), config(2)), seeded(Stack)
    train(engine, [0]), train_plain(plain, optimizer := sgd(plain), [0])
    engine.set_train_batch_size(24)
    train(engine, [3])
    engine = resumed(resumed(engine, tmp_path, config(2)), tmp_path, config(2))
    train(engine, range(4, 9)), train_plain(plain, optimizer, range(3, 9), accumulation=3)
    same_weights(engine.module, plain)


@pooled
def test_the_micro_batch_clipping_and_loss_scale_resume(tmp_path):
    settings = config(2, precision="fp16") | {"fp16": {"enabled": True}}
    engine = start(seeded(Stack), settings)
    engine.set_train_batch_size(16), engine.set_train_micro_batch_size(5), engine.optimizer.override_loss_scale(64)
    engine.optimizer.clip_grad = 0.25
    engine = resumed(engine, tmp_path, settings)
    assert (engine.get_batch_info(), engine.optimizer.clip_grad) == ((20, 5, 2), 0.25)
    assert (engine.optimizer.cur_scale, engine.optimizer.dynamic_loss_scale) == (64, False)


@pooled
def test_an_unfinished_update_is_not_dropped_for_another_accumulation_count(tmp_path):
    train(engine := start(seeded(Stack), config(2, 3)), [0])
    with pytest.raises(CheckpointError, match="part-way through 3 accumulation steps"):
        resumed(engine, tmp_path, config(2, 2))


@pooled
def test_a_fine_tune_keeps_its_own_batch(tmp_path):
    (engine := start(seeded(Stack), config(2))).set_train_batch_size(24)
    assert resumed(engine, tmp_path, config(2), load_optimizer_states=False).train_batch_size() == 8


@pooled
def test_a_batch_that_the_new_micro_batch_cannot_make_is_refused(tmp_path):
    (engine := start(seeded(Stack), config(2))).set_train_batch_size(24)
    with pytest.raises(CheckpointError, match=r"set_train_batch_size\(24\), which is no multiple of the 10"):
        resumed(engine, tmp_path, config(2) | {"train_micro_batch_size_per_gpu": 5})


@pytest.mark.parametrize(("key", "limit"), [({}, 0), ({"gradient_clipping": 0.5}, 0.5)], ids=["no key", "a key"])
@pooled
def test_the_default_clipping_stays_off_after_a_resume(tmp_path, key, limit):
    settings = {name: value for name, value in config(2).items() if name != "gradient_clipping"}
    engine = start(seeded(Stack), settings)
    engine.backward(squared(engine, dist.get_rank(), 0))
    nn.utils.clip_grad_norm_(engine.parameters(), 5.0)
    assert resumed(resumed(engine, tmp_path, settings), tmp_path, settings | key).gradient_clipping() == limit


@pooled
def test_a_wrapped_optimizer_with_other_groups_is_refused_before_anything_is_loaded(tmp_path):
    def by_layer(model):
        return Lookahead([{"params": model.blocks.parameters()}, {"params": model.head.parameters()}])

    start(seeded(Stack), config(2), by_layer).save_checkpoint(tmp_path)
    engine = start(seeded(Stack, 1), config(2), lambda model: Lookahead(model.parameters()))
    with pytest.raises(CheckpointError, match=r"has groups of \[14\] .* load_optimizer_states=False"):
        engine.load_checkpoint(tmp_path)
    same_weights(engine.module, seeded(Stack, 1), 0)


@pooled
def test_the_loader_follows_the_micro_batch_size_also_after_a_resume(tmp_path):
    def begin():
        model, rows = seeded(Stack), torch.arange(36.0)[:, None].expand(36, 11)
        engine, _, loader, _ = truezero.initialize(
            model=model, optimizer=sgd(model), config=config(2), training_data=rows
        )
        return engine, loader

    def step(engine, batch):
        engine.backward(engine(batch / 36).mean())
        engine.step()
        seen.append(batch[:, 0])

    (engine, loader), seen = begin(), []
    batches = iter(loader)
    step(engine, next(batches))
    engine.set_train_micro_batch_size(7)
    step(engine, next(batches))
    engine.save_checkpoint(tmp_path)
    engine, loader = begin()
    engine.load_checkpoint(tmp_path)
    for batch in loader:
        step(engine, batch)
    assert list(map(len, seen)) == [4, 7, 7]
    counts = torch.cat(seen).long().bincount(minlength=36)
    torch.distributed.all_reduce(counts)
    assert counts.tolist() == [1] * 36
