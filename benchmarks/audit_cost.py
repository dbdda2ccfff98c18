"""Time of an audited step as a multiple of a plain one, on a small random Llama.

    truezero run --num_gpus 2 benchmarks/audit_cost.py eager checkpointed compiled compiled-dropout

Every third step is audited, so that both kinds meet the same machine. The step before it sets the audit up, and that
time is charged to the audited step.
"""

import statistics
import sys
import tempfile
import time

import torch
import transformers

import truezero

WARM_UP, ROUNDS = 3, 3


def measure(case, folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 8, "num_attention_heads": 6}
    dropout = 0.1 if "dropout" in case else 0.0
    shape = transformers.LlamaConfig(vocab_size=2048, use_cache=False, attention_dropout=dropout, **sizes)
    model = transformers.LlamaForCausalLM(shape).train()
    if "checkpointed" in case:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": {"stage": 3},
        "audit": {"enabled": True, "first_steps": 0, "every": 3, "output": f"{folder}/audit.json"},
    }
    engine, *_ = truezero.initialize(model=model, config=config)
    if "compiled" in case:
        engine.compile()
    torch.manual_seed(engine.global_rank)
    seconds = []
    for _ in range(WARM_UP + 3 * ROUNDS):
        tokens = torch.randint(2048, (1, 256), device=engine.device)
        start = time.perf_counter()
        engine.backward(engine(tokens, labels=tokens).loss)
        engine.step()
        seconds.append(time.perf_counter() - start)
    plain, setting_up, audited = (statistics.median(seconds[WARM_UP + kind :: 3]) for kind in range(3))
    audited += setting_up - plain
    if engine.global_rank == 0:
        print(f"{case:<18} plain {plain:.3f} s   audited {audited:.3f} s   {audited / plain:.2f} times", flush=True)
    engine.destroy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name in [word for word in sys.argv[1:] if not word.startswith("--local_rank")] or ["eager"]:
            measure(name, scratch)
