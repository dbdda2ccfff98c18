"""What a drawn script can do with a transformers model whose computation the engine transforms.

Each rank also runs its batches through a plain copy on the host. The copies' gradients are averaged before each update,
so they all hold the weights of one process.
"""

import contextlib
import copy
import functools
import re
from unittest import mock

import peft
import torch
import torch.distributed as dist
import torch.nn.functional as F

import truezero
from support.causal_families import tiny_family
from support.training import config, masters, seeded, sgd, start, trainable

DENSE = ("llama", "llama", "qwen2", "gemma2", "gpt2", "gemma4_text", "lfm2")
MIXTURES = ("qwen3_moe", "mixtral", "gpt_oss", "deepseek_v3")
EXPERT_WEIGHTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
BATCHES = ("plain", "left padded", "right padded", "packed", "shared prompt", "shared prompt")
# No model here gives the proof a reason to turn a transform off.
FALSE_ALARMS = re.compile("would change the numbers|cannot be checked|has no effect")
family = functools.cache(tiny_family)


@functools.cache
def host_group():
    return dist.new_group(backend="gloo")


def import_what_scripts_need():
    """Before ranks are forked, since each would take seconds for it. This must run no backward pass."""
    for name in {*DENSE, *MIXTURES}:
        model = peft.get_peft_model(family(name)(), peft.LoraConfig(target_modules=["lm_head"]))
        model(input_ids=(ids := torch.ones(1, 4, dtype=torch.long)), labels=ids)
    model.eval().generate(input_ids=ids, max_new_tokens=1)


def own_loss(model, batch):
    return model(**batch).loss


def loss_over_items(model, batch):
    return model(**batch, num_items_in_batch=40).loss


def log_likelihoods(logits, batch):
    return -F.cross_entropy(logits[:, :-1].float().transpose(1, 2), batch["labels"][:, 1:], reduction="none").mean(1)


def without_labels(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def preference(model, batch):
    """DPO's loss. With LoRA the reference is the same model without its adapters."""
    adapted = getattr(model, "module", model)
    with torch.no_grad(), getattr(adapted, "disable_adapter", contextlib.nullcontext)():
        reference = log_likelihoods(model(**without_labels(batch)).logits, batch)
    gains = log_likelihoods(model(**without_labels(batch)).logits, batch) - 0.5 * reference
    return F.softplus(0.3 * gains[-1] - gains[0])


def two_passes(model, batch):
    """The second is larger, so a budget or the proof may change a transform before the first one's backward."""
    return -0.3 * model(**{name: value[-1:] for name, value in batch.items()}).loss + model(**batch).loss


def with_hidden_states(model, batch):
    output = model(**batch, output_hidden_states=True)
    return output.loss + output.hidden_states[1][batch["labels"] >= 0].float().tanh().mean()


def with_logits(model, batch):
    output = model(**batch)
    return output.loss + 0.1 * log_likelihoods(output.logits, batch).mean()


def with_hook_on_logits(model, batch):
    output = model(**batch)
    output.logits.register_hook(skewed)
    return output.loss


LOSSES = [own_loss] * 4 + [
    loss_over_items,
    preference,
    two_passes,
    with_hidden_states,
    with_logits,
    with_hook_on_logits,
]


def skewed(gradient):
    """Not linear, so it shows a partial gradient. The loss scale passes through it."""
    return None if gradient is None else gradient + 0.5 * gradient.abs()


def by_place(values):
    """Scales each token by its place in the batch, so it shows tiles, slices and dropped tokens."""
    places = torch.arange(values.shape[:-1].numel(), device=values.device).view(*values.shape[:-1], 1)
    return values * (1 + 0.2 * places.cos()).to(values.dtype)


def on_output(change):
    def hook(module, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return hook


def batches_of(kind, seed, row_range, length_range):
    generator = torch.Generator().manual_seed(seed)

    def numbers(low, high, *shape):
        return torch.randint(low, high + 1, shape, generator=generator)

    while True:
        rows, length = int(numbers(*row_range)), int(numbers(*length_range))
        ids, places = numbers(3, 60, rows, length), torch.arange(length).expand(rows, -1)
        starts, ends = torch.zeros(rows, 1), torch.full((rows, 1), length)
        if kind == "left padded":
            starts = numbers(0, length - 3, rows, 1)
        if kind in ("right padded", "shared prompt"):
            ends = numbers(length // 2 + 2, length, rows, 1)
        if kind == "shared prompt":
            prompts = numbers(0, min(rows - 1, 1), rows)
            ids[:, : length // 2], starts = ids[prompts, : length // 2], numbers(0, 2, rows, 1)[prompts]
        mask = (starts <= places) & (places < ends)
        batch = {"input_ids": ids * mask, "labels": ids.masked_fill(~mask | (places <= starts + 1), -100)}
        if kind == "packed":
            batch["position_ids"] = (places % int(numbers(3, length))).contiguous()
        elif kind != "plain":
            batch["attention_mask"] = mask.long()
        yield batch


@contextlib.contextmanager
def routing_margins():
    """A list that gets, for each router's call, how near a token came to another expert."""
    margins, topk = [], torch.topk

    def noting(scores, k, dim=-1, **options):
        if k < scores.shape[dim]:
            best = topk(scores.detach(), k + 1, dim).values
            margins.append(float((best[..., -2] - best[..., -1]).min()))
        return topk(scores, k, dim, **options)

    with mock.patch.object(torch, "topk", noting):
        yield margins


class LanguageScript:
    """Its public methods are the actions. `draw` gives the same numbers on every rank."""

    # Each as often as it is to be drawn.
    ACTIONS = (
        ("train",) * 8 + ("hook",) * 2 + ("unhook", "evaluate", "generate", "checkpointing", "save", "load", "load")
    )
    LENGTH, ENDING = 7, ("train", "train", "compare")

    def __init__(self, draw, folder):
        self.draw, self.folder, self.rank, self.ranks = draw, folder, dist.get_rank(), dist.get_world_size()
        self.done, self.told, self.hooks, self.saved, self.micro_steps = [], [], [], None, 0
        self.family = draw.choice(draw.choice([DENSE, MIXTURES]))
        self.accumulation, self.clip = draw.choice([1, 1, 2]), draw.choice([0.0, 1.0])
        self.precision = draw.choice([None] * 6 + ["bf16", "fp16"])
        self.updates_between_comparisons = 3
        if self.family == "gemma4_text":  # It does not scale its attention scores, so rounding has a large effect.
            self.precision, self.updates_between_comparisons = None, 1
        self.lora = draw.choice([None, None, None, "layers", "head", "experts"])
        self.attention = draw.choice([None, None, "eager"])
        # Each new graph takes as long as several scripts, so a compiled one keeps to one loss and one kind of batch.
        self.compiles = self.ranks == 2 and draw.random() < 0.06
        self.losses, self.kinds = (draw.sample(each, 1) if self.compiles else each for each in (LOSSES, BATCHES))
        self.settings = None

    def __str__(self):
        return f"{self.family}, attention {self.attention}, LoRA on {self.lora}, {self.settings}"

    def start(self):
        host_group()
        self._cleanup = contextlib.ExitStack()
        for name in ("warn", "warn_once", "inform"):
            self._cleanup.enter_context(mock.patch.object(truezero.log, name, lambda line, **_: self.told.append(line)))
        self.plain = seeded(self._build)
        self.optimizer = sgd(self.plain)
        self._mark_weights()
        self._start_engine()

    def close(self):
        self.engine.destroy()
        self._cleanup.close()

    def _build(self):
        # In 16 bits every token takes all experts, since rounding would send some to other ones.
        changes = {"num_experts_per_tok": 4} if self.precision and self.family in MIXTURES else {}
        model = family(self.family, self.attention, **changes)()
        if not self.lora:
            return model
        options = {"r": 2, "init_lora_weights": False, "lora_alpha": 1, "fan_in_fan_out": self.family == "gpt2"}
        targets = ["o_proj", *["up_proj", "c_fc", "w1"] * (self.family in DENSE), *["lm_head"] * (self.lora == "head")]
        options["target_modules"] = targets
        if self.lora == "experts" and self.family in MIXTURES:
            options["target_parameters"] = EXPERT_WEIGHTS
        return peft.get_peft_model(model, peft.LoraConfig(**options)).train()

    def _sometimes(self, chance, **options):
        return {key: self.draw.choice(values) for key, values in options.items() if self.draw.random() < chance}

    def _draw_settings(self):
        stage, host = self.draw.choice([0, 1, 2, 3, 3, 3]), [{"device": "cpu"}]
        zero = self._sometimes(0.2, offload_optimizer=host, reduce_bucket_size=[10])
        if stage == 3:
            zero |= self._sometimes(0.2, stage3_max_reuse_distance=[10**9], stage3_param_persistence_threshold=[70])
            zero |= self._sometimes(0.1, offload_param=host)
        groups = [size for size in (2, 3, 4) if self.ranks % size == 0]
        ours = self._sometimes(0.5, chunked_loss=[16, 40], tiled_mlp=[24, 40], sequence_parallel=groups)
        ours |= self._sometimes(0.4, remove_padding=[True], share_prefixes=[True], balance_tokens=[True])
        ours |= self._sometimes(0.25, memory_budget=["100KB", "1MB", "3MB", "8GB"], offload_activations=[True])
        settings = config(stage, self.accumulation, self.clip, self.precision, **zero) | {"truezero": ours}
        if self.family in MIXTURES and self.ranks != 3 and self.draw.random() < 0.7:
            settings["expert_parallel"] = {"enabled": True, "autoep_size": self.draw.choice(groups)}
        return settings | self._sometimes(0.06, audit=[{"output": str(self.folder / "audit.json"), "first_steps": 2}])

    def _start_engine(self):
        self.unhook()
        self.settings, self.model = self._draw_settings(), seeded(self._build)
        self.checkpointing()
        self.engine = start(self.model, self.settings)
        self.group_size = self.settings["truezero"].get("sequence_parallel", 1)
        if self.compiles:
            self.done.append("(compiled)")
            torch.compiler.reset()
            self.engine.compile(backend="aot_eager")

    def _batches(self):
        """Endless for this rank's sequence group. Every group has other shapes."""
        seed = self.draw.getrandbits(32) + self.rank // self.group_size
        kind = self.draw.choice(self.kinds)
        rows, length = self.draw.choice([(3, 12), *[(4, 24)] * 4, (8, 60)])
        self.done.append(f"({kind})")
        return batches_of(kind, seed, *([(3, 3), (20, 20)] if self.compiles else [(1, rows), (length // 2, length)]))

    def _on_both(self, function, batches):
        """The results of the engine and of the plain model, on a batch in which no token nearly changes its expert."""
        for batch in batches:
            with routing_margins() as margins:
                want = function(self.plain, batch)
            if min(margins, default=1) > 1e-5:
                break
        got = function(self.engine, {name: value.to(self.engine.device) for name, value in batch.items()})
        self._assert_near(got.detach().float().cpu(), want.detach(), 0.05 * want.numel() ** 0.5, function.__name__)
        return got, want

    def _assert_near(self, got, want, floor, what):
        error = float((got - want).norm() / (want.norm() + floor))
        assert error < (0.2 if self.precision else 1e-3), f"{what} is {error:.2%} off"

    def compare(self):
        """How far the weights have moved. 16-bit rounding can outweigh one small gradient, so then they go together."""
        got, want = masters(self.model), dict(self.plain.named_parameters())
        for together in [list(self.marked)] if self.precision else ([name] for name in self.marked):
            moves = ([each[name].detach().cpu() - self.marked[name] for name in together] for each in (got, want))
            pair = (torch.cat([move.flatten() for move in each]) for each in moves)
            self._assert_near(*pair, 0.05 if self.precision else 0.002, f"the update of {together[0]}")
        assert not list(filter(FALSE_ALARMS.search, self.told))
        for name in self.marked:  # Training amplifies rounding, so the plain model goes on from the engine's weights.
            want[name].data = got[name].cpu().clone()
        self._mark_weights()

    def _mark_weights(self):
        self.marked = {
            name: each.detach().clone() for name, each in self.plain.named_parameters() if each.requires_grad
        }

    def train(self):
        loss = self.draw.choice(self.losses)
        self.done.append(f"({loss.__name__})")
        got, want = self._on_both(loss, self._batches())
        (want / self.accumulation / self.ranks).backward()
        self.engine.backward(got)
        self.engine.step()
        self.micro_steps += 1
        if self.micro_steps % self.accumulation == 0:
            self._update_plain()
        if self.micro_steps % (self.updates_between_comparisons * self.accumulation) == 0:
            self.compare()

    def _update_plain(self):
        params = [param for param in trainable(self.plain) if param.grad is not None]
        dist.all_reduce(total := torch.cat([param.grad.flatten() for param in params]), group=host_group())
        for param, gradient in zip(params, total.split([param.numel() for param in params]), strict=True):
            param.grad.copy_(gradient.view_as(param))
        if self.clip:
            torch.nn.utils.clip_grad_norm_(params, self.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def evaluate(self):
        """Each sequence group takes another number of batches."""

        def logits(model, batch):
            return model(**batch).logits[batch["labels"] >= 0]

        counts, batches = [self.draw.randrange(1 if self.compiles else 3) for _ in range(self.ranks)], self._batches()
        with self._in_eval(), self.draw.choice([torch.no_grad, torch.inference_mode])():
            for _ in range(counts[self.rank // self.group_size]):
                self._on_both(logits, batches)

    def generate(self):
        """One rank alone. The second token is forced, so that rounding cannot choose another."""

        def generated_logits(model, batch):
            options = {"max_new_tokens": 2, "use_cache": True, "synced_gpus": False, "suppress_tokens": range(60)}
            ids = batch["input_ids"].clamp(min=3)
            output = getattr(model, "module", model).generate(
                input_ids=ids, output_logits=True, return_dict_in_generate=True, **options
            )
            return output.logits[1]

        batches, alone = self._batches(), self.draw.randrange(self.ranks)
        batch = next(batches)
        if self.rank == alone and not self.compiles:
            with self._in_eval():
                self._on_both(generated_logits, [batch])

    @contextlib.contextmanager
    def _in_eval(self):
        self.plain.eval(), self.engine.eval()
        yield
        self.plain.train(), self.engine.train()

    def checkpointing(self):
        reentrant = self.draw.choice([None, False, False, True])
        if self.family == "gemma4_text" and reentrant:  # In one process too, the shared keys would get no gradient.
            reentrant = False
        self.done.append(f"(reentrant {reentrant})")
        for model in (self.plain, self.model):
            model.gradient_checkpointing_disable()
            if reentrant is not None:
                model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def hook(self):
        kind = self.draw.choice(["output", "output", "input", "tokenwise", "gradient"])
        parts = r".*(layers\.\d|h\.\d|mlp|attn|up_proj|o_proj|experts|gate|router|norm|ln_f|embed_tokens|wte|lm_head)"
        names = [name for name, _ in self.plain.named_modules() if re.fullmatch(parts, name)]
        names = [name for name in names if not re.search("[qkv]_norm|lora_", name)]
        if kind == "gradient":
            names = [name for name, param in self.plain.named_parameters() if param.requires_grad]
        self.done.append(f"({kind} of {(name := self.draw.choice(names))})")
        for model in (self.plain, self.model):
            self.hooks.append(self._register(model, kind, name))

    def _register(self, model, kind, name):
        if kind == "gradient":
            return model.get_parameter(name).register_hook(skewed)
        module = model.get_submodule(name)
        if kind == "input":
            return module.register_forward_pre_hook(
                lambda _, args: (by_place(args[0]), *args[1:]) if args and args[0].is_floating_point() else None
            )
        hook = on_output(by_place) if kind == "output" else truezero.tokenwise(on_output(lambda x: x + 0.2 * x.tanh()))
        return module.register_forward_hook(hook)

    def unhook(self):
        while self.hooks:
            self.hooks.pop().remove()

    def save(self):
        self.engine.save_checkpoint(self.folder, tag := str(len(self.done)))
        values = [(param.detach(), param.grad) for param in trainable(self.plain)]
        self.saved = tag, copy.deepcopy((values, self.optimizer.state_dict(), self.micro_steps))

    def load(self):
        """Into this engine, or into a new one with other settings."""
        if self.saved is None:
            self.save()
        self.compare()
        if self.draw.random() < 0.5 and not self.compiles:
            self.done.append(f"(after {self.settings})")
            self.engine.destroy()
            self._start_engine()
        self.engine.load_checkpoint(self.folder, self.saved[0])
        values, optimizer_state, self.micro_steps = copy.deepcopy(self.saved[1])
        for param, (value, gradient) in zip(trainable(self.plain), values, strict=True):
            param.data, param.grad = value, gradient
        self.optimizer.load_state_dict(optimizer_state)
        self._mark_weights()
