"""What a user of transformers would write for some of the commands. commands.py runs it."""

import json
import signal
import sys
from itertools import chain
from pathlib import Path

import transformers

LENGTH, RUN = 128, Path("run")


class Stoppable(transformers.TrainerCallback):
    """Logs each step as robertax does, and saves and stops on SIGTERM."""

    is_asked = False

    def on_train_begin(self, *_, **__):
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_asked", True))

    def on_step_end(self, _, state, control, **__):
        print(f"step {state.global_step}  loss", file=sys.stderr, flush=True)
        control.should_save = control.should_training_stop = self.is_asked


def trainer(name: str, text: str, rows: int, batch_size: int) -> transformers.Trainer:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()]
    ids = list(chain.from_iterable(tokenizer(texts)["input_ids"]))
    data = [{"input_ids": ids[at * LENGTH :][:LENGTH]} for at in range(rows)]
    arguments = transformers.TrainingArguments(
        RUN,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        prediction_loss_only=True,
        max_steps=2000,
        report_to="none",
        disable_tqdm=True,
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer)
    return transformers.Trainer(model, arguments, collator, data, data, tokenizer, callbacks=[Stoppable()])


def newest() -> Path | None:
    return max(RUN.glob("checkpoint-*"), key=lambda path: path.stat().st_mtime, default=None)


def train(name: str, text: str, batch_size: str) -> None:
    trainer(name, text, 512, int(batch_size)).train(resume_from_checkpoint=newest() and str(newest()))
    sys.exit(75)


def evaluate(name: str, text: str, rows: str) -> None:
    print(trainer(name, text, int(rows), 8).evaluate())


def export() -> None:
    for kind in (transformers.AutoModelForMaskedLM, transformers.AutoTokenizer):
        kind.from_pretrained(newest()).save_pretrained("exported")


def predict(name: str, file: str) -> None:
    fill = transformers.pipeline("fill-mask", model=name)
    print(
        fill(Path(file).read_text().replace("<mask>", fill.tokenizer.mask_token).splitlines(), batch_size=32)
    )


if __name__ == "__main__":
    {"train": train, "evaluate": evaluate, "export": export, "predict": predict}[sys.argv[1]](*sys.argv[2:])
