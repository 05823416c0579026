#!/usr/bin/env bash
# Study batch size against learning rate, and read off the critical batch size.
#   batch_size.sh CORPUS OUT [key=value...]
set -euo pipefail
corpus=${1:?text, or a store} out=${2:?a new folder}
shift 2

# Every run gets the same text, and keeps its rate until near the end.
study=(robertax sweep tiny --data "$corpus" --out "$out/study"
    --grid "train.batch_size=${BATCH_SIZES:-16,32,64,128,256,512,1024}" --grid "optimizer.learning_rate=${RATES:-1e-3,3e-3,9e-3}"
    train.tokens=2e6 optimizer.schedule=wsd optimizer.warmup_steps=20 optimizer.clip_norm=1
    model.start=neighbours model.start_bias=frequencies "$@")

"${study[@]}" --dry-run
"${study[@]}"
robertax report "$out/study" --out "$out/report.html"
