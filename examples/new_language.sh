#!/usr/bin/env bash
# Pretrain a small model for a new language, rehearse a large one for a pod, fine-tune, and export.
#   new_language.sh CORPUS TASK TASK_DATA OUT [key=value...]
# The settings are for pretraining. The last step needs transformers and PyTorch.
set -euo pipefail
corpus=${1:?a folder of JSON Lines} task=${2:?classify, korquad...} labelled=${3:?its data} out=${4:?a new folder}
shift 4

robertax tokenizer "$corpus" --kind sentencepiece --vocab-size "${VOCAB_SIZE:-8000}" --out "$out/tokenizer"
robertax prepare "$corpus" --tokenizer "$out/tokenizer" --out "$out/store"
robertax inspect "$out/store" data.length=128

robertax pretrain tiny --data "$out/store" --out "$out/run" \
    data.length=128 model.start=neighbours model.start_bias=frequencies optimizer.clip_norm=1 "$@"
robertax plan roberta_base --tokenizer "$out/tokenizer" --target v5e-256

# The papers' learning rates are far too low for a model this small.
robertax finetune "$out/run" --task "$task" --data "$labelled" --out "$out/tuned" optimizer.learning_rate=5e-4 task.epochs=2
robertax export "$out/tuned" --out "$out/task-model"
robertax export "$out/run" --out "$out/model"

python - "$out/model" <<'END'
import sys
from transformers import pipeline

print([guess["token_str"] for guess in pipeline("fill-mask", model=sys.argv[1])("1945 <mask>")])
END
