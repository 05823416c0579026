"""The model card of an export. It may be published, so it names no path and quotes no text."""

from dataclasses import asdict

from data_pipeline.folders import Json
from robertax.models.architecture import Architecture

_CARD = """\
---
library_name: transformers
pipeline_tag: fill-mask
tags:
- roberta
- robertax
---

# RoBERTa, {model.layers} layers of width {model.width}

A masked language model with {parameters:,} parameters, exported by robertax.

```python
from transformers import pipeline

pipeline("fill-mask", model="path/to/this/folder")("The cat sat on the <mask>.")
```
"""


def model_card(architecture: Architecture, parameters: int, training: Json) -> str:
    card = _CARD.format(model=architecture, parameters=parameters)
    for title, facts in {"Architecture": asdict(architecture), "Training": training}.items():
        if facts:
            rows = "".join(f"| {name} | {value} |\n" for name, value in facts.items())
            card += f"\n## {title}\n\n| | |\n|---|---|\n{rows}"
    return card
