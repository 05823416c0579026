#!/usr/bin/env bash
# Continue roberta-base over three domains with growth, see whether it forgot, add a fourth, and fine-tune.
#   lifelong.sh CORPORA TASK TASK_DATA OUT [key=value...]
# CORPORA holds wb, news, reviews, bio and cs. wb stands in for what the model already knows.
set -euo pipefail
corpora=${1:?a folder of corpora} task=${2:?chemprot, classify...} labelled=${3:?its data} out=${4:?a new folder}
shift 4

# Short stages need a low rate and a long ramp: see docs/lifelong.md.
learn=(robertax lifelong lifelong_bert_large --init "${MODEL:-FacebookAI/roberta-base}" --out "$out/life"
    train.steps=200 train.batch_size=32 data.length=128 validation.max_rows=128
    growth.layers=1 growth.width=64 growth.ramp=0.7 optimizer.learning_rate=2e-5 "$@"
    --known "wb=$corpora/wb")
for domain in news reviews bio; do
    learn+=(--domain "$domain=$corpora/$domain")
done

# In its table, each column shows what became of one domain, and AP+ is the mean forgetting.
if [[ ! -d $out/life/stages/4-cs ]]; then # Once a domain has begun, the command must name it.
    "${learn[@]}"
    robertax evaluate "$out/life" --domain news
fi

# Only the new stage runs.
"${learn[@]}" --domain "cs=$corpora/cs"
robertax report "$out/life" --out "$out/report.html"

robertax finetune "$out/life" --domain bio --task "$task" --data "$labelled" --out "$out/tuned" task.epochs=1
