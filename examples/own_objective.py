"""Pretrain with a focal loss, which counts a token for less once the model gets it right.

python own_objective.py CORPUS OUT [key=value...]
robertax pretrain tiny --data CORPUS --out OUT train.objective=own_objective.py:Focal
"""

import sys

import jax.numpy as jnp

import robertax
from robertax.objectives import LanguageModelling, Sums, cross_entropy, sum_where


class Focal(LanguageModelling):
    def __call__(self, model, batch):
        (logits, targets, used), _ = self.predict(model, batch)
        losses = cross_entropy(logits, targets)
        loss, tokens = sum_where(used, jnp.square(1 - jnp.exp(-losses)) * losses)
        return Sums(loss, tokens, {"cross_entropy": sum_where(used, losses)})


if __name__ == "__main__":
    corpus, out, *settings = sys.argv[1:]
    overrides = {"train.objective": Focal} | dict(setting.split("=", 1) for setting in settings)
    print(robertax.pretrain("tiny", data=corpus, out=out, overrides=overrides))
