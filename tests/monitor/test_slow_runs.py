"""A slow loader, a slow rank and a slow link are told apart. Delays are planted far above the machine's noise."""

import csv
import gzip
import json
import os
import re
import time

import pytest
import torch
import torch.distributed as dist
import transformers
from cli import commands
from torch.utils.flop_counter import FlopCounterMode

from support.ranks import run_ranks
from support.training import Stack, config, seeded, squared, start, train
from truezero.config import load_settings
from truezero.errors import ConfigError
from truezero.features.monitor import late_ranks
from truezero.features.monitor.profile import TRACE_FILE
from truezero.features.monitor.step_meter import PARTS, RankReading, Reading
from truezero.features.monitor.work import Work, WorkCounter

DELAY = 0.6


def with_delay(settings, where, ranks, steps=3, delay=DELAY):
    def run():
        def pause(place):
            time.sleep(delay * (place == where and dist.get_rank() in ranks))

        engine = start(seeded(Stack), settings)
        engine.module.blocks[1].register_forward_pre_hook(lambda *_: pause("compute"))
        train(engine, range(steps), lambda *args: (pause("data"), squared(*args))[1])

    run_ranks(run)


def last_values(folder):
    rows = {path.stem: list(csv.reader(path.read_text().splitlines())) for path in folder.rglob("*.csv")}
    return {name.removeprefix("Train_Samples_"): float(each[-1][1]) for name, each in rows.items()}


def logged(folder):
    return config(3) | {"csv_monitor": {"enabled": True, "output_path": str(folder)}, "steps_per_print": 1}


def test_a_slow_loader_on_every_rank(tmp_path):
    with_delay(logged(tmp_path), "data", (0, 1))
    values = last_values(tmp_path)
    assert max(PARTS, key=lambda part: values[f"elapsed_time_ms_{part}"]) == "data"


@pytest.mark.parametrize("where", ["data", "compute"])
def test_a_slow_rank_is_named_and_not_taken_for_a_slow_network(tmp_path, capfd, where):
    with_delay(logged(tmp_path), where, (1,))
    values = last_values(tmp_path)
    assert values["slowest_rank"] == 1
    assert values["elapsed_time_ms_waiting"] > values["elapsed_time_ms_communication"]
    assert re.search(rf"step 3 .* slowest rank 1, \+\d+ ms in {where}", capfd.readouterr().err)


def test_a_slow_link_is_what_all_ranks_wait_for():
    ranks = [RankReading({"compute": 1 + lag, "communication": 4 - lag}, {}, Work(), lag) for lag in (0, 1)]
    reading = Reading.of(ranks, sharing=1)
    assert reading.parts == {"data": 0, "compute": 1.5, "communication": 3, "update": 0, "waiting": 0.5}
    assert reading.peak_bytes == 1 and reading.slowest == (1, 1, "compute")


def test_a_rank_that_is_always_late_gets_one_warning(monkeypatch, capfd):
    monkeypatch.setattr(late_ranks, "STEPS", 3)
    with_delay(config(2), "data", (1,), steps=9, delay=DELAY / 2)
    assert len(re.findall(r"Rank 1 on \S+ was late in 3 of the last 3 steps", capfd.readouterr().err)) == 1


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=50, attn_implementation="eager"))


def test_model_flops_are_those_that_torch_counts():
    model, tokens = llama(), torch.zeros(3, 8, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        model(tokens, labels=tokens).loss.backward()
    (work := WorkCounter(model)).add((tokens,), {})
    masked_pairs = 12 * 2 * 32 * 3 * (8 * 7 // 2)  # Eager attention computes them too.
    assert work.take() == (24, 24, pytest.approx(counter.get_total_flops() - masked_pairs, rel=1e-3))


def test_a_config_whose_sizes_differ_between_layers():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 50, "vocab_size_per_layer_input": 50}
    with torch.device("meta"):
        work = WorkCounter(transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**sizes)))
    work.add((torch.zeros(1, 4, dtype=torch.long),), {})
    assert work.take().flops > 0


def test_padding_is_not_counted_and_packed_documents_are_apart():
    work, tokens = WorkCounter(llama()), torch.zeros(2, 4, dtype=torch.long)
    work.add((), {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 1, 1], [0, 0, 1, 1]])})
    padded = work.take()
    work.add((), {"input_ids": tokens.view(1, 8)[:, :6], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1]])})
    assert padded[:2] == (8, 6) and work.take() == (6, 6, padded.flops)


def test_a_profile_has_all_ranks_and_names_the_largest_loss(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    with_delay(config(3) | {"truezero": {"profile_steps": "2-3"}}, "data", (0, 1), steps=4)
    assert re.search(r"largest overheads:\n.* loading data.*add workers", capfd.readouterr().err)
    events = json.loads(gzip.decompress((tmp_path / TRACE_FILE).read_bytes()))["traceEvents"]
    names = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    gathers = [names[event["pid"]][:6] for event in events if event["name"] == "truezero gather: blocks.1"]
    assert sorted(gathers) == ["rank 0"] * 4 + ["rank 1"] * 4
    assert os.listdir(tmp_path) == [TRACE_FILE]


@pytest.mark.parametrize(("wait", "warmup"), [(2, 1), (0, 2), (0, 4), (1, 0)])
def test_a_profiler_of_the_scripts_goes_first(tmp_path, monkeypatch, capfd, wait, warmup):
    def run():
        engine = start(Stack(), config(2) | {"truezero": {"profile_steps": "2-4"}})
        with torch.profiler.profile(schedule=torch.profiler.schedule(wait=wait, warmup=warmup, active=2)) as own:
            for step in range(wait + warmup + 1):
                train(engine, [step])
                own.step()
        train(engine, range(4))
        return "aten::addmm" in {event.name for event in own.events()}

    monkeypatch.chdir(tmp_path)
    assert run_ranks(run, 1) == [True]
    assert "Another profiler is at work" in capfd.readouterr().err and not os.listdir(tmp_path)


@pytest.mark.slow
def test_a_run_may_end_while_it_is_profiled(tmp_path):
    script = """
        import torch, truezero
        engine = truezero.initialize(model=torch.nn.Linear(2, 2), config={"optimizer": {"type": "Adam"}})[0]
        for _ in range(5):
            engine.backward(engine(torch.ones(1, 2)).sum())
            engine.step()
    """
    done = commands.run(tmp_path, "--num_gpus", 2, "--profile", commands.write(tmp_path / "train.py", script))
    assert done.returncode == 0 and "Choose earlier steps" in done.stderr, done.stderr


@pytest.mark.parametrize("steps", ["0", "7-5", "five", "1,2", True])
def test_bad_steps_are_refused(steps):
    with pytest.raises(ConfigError, match="such as 5-7"):
        load_settings({"truezero": {"profile_steps": steps}})


def test_deepspeeds_flops_profiler_and_comms_logger(tmp_path, capfd):
    blocks = {"flops_profiler": {"enabled": True, "profile_step": 1, "output_file": str(tmp_path / "flops")}}
    with_delay(config(3) | blocks | {"comms_logger": {"enabled": True, "verbose": True}}, "", ())
    weights = sum(param.numel() for param in Stack().parameters() if param.ndim == 2)
    found = re.match(r"Step 2 on rank 0: 1,242 parameters, (\S+) FLOPs", (tmp_path / "flops").read_text())
    assert float(found[1]) == pytest.approx(6 * 4 * weights, rel=0.1)
    assert re.search(r"step 3 .*gather MB 0.00\d+ \| reduce MB 0.00", capfd.readouterr().err)
