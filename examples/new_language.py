"""new_language.sh from Python. Each `# %%` begins a notebook's cell, and any cell may be run again.

python new_language.py CORPUS TASK TASK_DATA OUT [key=value...]
"""

# %%
import os
import sys
from pathlib import Path

import transformers

import robertax

corpus, task, labelled, folder, *settings = sys.argv[1:]
out, vocab_size = Path(folder), int(os.environ.get("VOCAB_SIZE", 8000))

# %%
robertax.tokenizer(corpus, kind="sentencepiece", vocab_size=vocab_size, out=out / "tokenizer")
store = robertax.prepare(corpus, tokenizer=out / "tokenizer", out=out / "store")
print(f"{store['tokens']:,} tokens in {store['documents']:,} documents")

# %%
overrides = {"data.length": 128, "optimizer.clip_norm": 1}
overrides |= {"model.start": "neighbours", "model.start_bias": "frequencies"}
overrides |= dict(setting.split("=", 1) for setting in settings)
run = robertax.pretrain("tiny", data=out / "store", out=out / "run", overrides=overrides)
print(f"Perplexity {run['perplexity']:.1f} after {run['step']:,} steps")

# %%
plan = robertax.plan("roberta_base", tokenizer=out / "tokenizer", target="v5e-256")
print(f"roberta_base would take about {plan['hours']:.0f} hours on a v5e-256")

# %%
tuning = {"optimizer.learning_rate": 5e-4, "task.epochs": 2}
tuned = robertax.finetune(out / "run", task=task, data=labelled, out=out / "tuned", overrides=tuning)
print(f"F1 {tuned['f1']:.1f} on {tuned['examples']:,} examples")

# %%
model = robertax.export(out / "run", out=out / "model")["out"]
(ours,) = robertax.predict(model, "1945 <mask>")["predictions"]
theirs = transformers.pipeline("fill-mask", model=model)("1945 <mask>")
print("robertax:    ", [(guess["id"], round(guess["probability"], 3)) for guess in ours])
print("transformers:", [(guess["token"], round(guess["score"], 3)) for guess in theirs])
