"""`robertax predict` with a fine-tuned model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from robertax.recipes import name_idle
from robertax.tasks.catalog import TASKS
from robertax.tasks.dataset import Example, text_of
from robertax.tasks.kinds import encode, read_examples
from robertax.tasks.predictor import Predictor
from robertax.workflows.models import SavedModel
from robertax.workflows.task_setup import TASK_SCORING_SETTINGS, scoring_setup, task_settings

# For a model that does not name its task. One that answers questions may then abstain.
_USUAL_TASKS = {"classification": "classify", "choice": "race", "span": "squad2"}


class Asker:
    """Puts texts to a model as its own task would."""

    def __init__(self, saved: SavedModel, domain: str | None, overrides: Json):
        task = TASKS[saved.task.get("task.name") or _USUAL_TASKS[saved.architecture.head]]
        self._saved, self._task = saved, task
        self._setup = scoring_setup(saved, task, task_settings(task, saved, overrides, domain, as_tuned=True))
        name_idle(overrides, TASK_SCORING_SETTINGS)

    def read(self, files: Sequence[Path], options: Sequence[str]) -> list[Example]:
        if options:
            raise UserError("--option needs --context")
        return read_examples(self._task, files, self._setup.settings, needs_gold=False)

    def completed(
        self, examples: Sequence[Example], context: str | None, options: Sequence[str]
    ) -> list[Example]:
        """Each with the `context` and `options` that they share."""
        head, passage = self._task.head, text_of(context, "--context", "the command")
        if bool(options) != (head == "choice"):
            raise UserError(
                "only a model for multiple choice takes --option"
                if options
                else "give each possible answer as --option"
            )
        others = () if context is None else (passage.strip() if head == "classification" else passage,)
        choices = tuple(text_of(option, "--option", "the command") for option in options)
        return [
            example._replace(texts=(example.texts[0].strip(), *others), options=choices)
            for example in examples
        ]

    def predictions(self, examples: Sequence[Example], top: int) -> list[Any]:
        saved, setup = self._saved, self._setup
        self._require_texts(len(examples[0].texts))
        mesh, params = saved.on_devices(setup.settings)
        labels = setup.model.labels if setup.settings.task.labels else saved.architecture.labels

        def shown(example: Example, prediction: Any) -> Any:
            if self._task.head == "span":
                return prediction
            if len(labels) == 1:
                return {"score": float(prediction[0])}
            key, names = ("option", example.options) if example.options else ("label", labels)
            return [
                {key: names[n], "probability": float(prediction[n])} for n in np.argsort(-prediction)[:top]
            ]

        predictions = Predictor(encode(setup, examples), mesh).predictions(params)
        return list(map(shown, examples, predictions or [], strict=True))

    def _require_texts(self, count: int) -> None:
        """A classifier from elsewhere does not say whether it takes pairs."""
        task, remembered = self._task, self._saved.task
        if task.head != "classification" and count == 1:
            raise UserError("the model needs a passage to read: give it as --context")
        is_pair = len(task.texts) == 2 or bool(remembered.get("task.pair_field"))
        if task.head == "classification" and remembered and is_pair != (count == 2):
            raise UserError(
                "the model was fine-tuned on pairs: give the second text as --context, or --text-field twice"
                if is_pair
                else "the model was fine-tuned on single texts: it takes no --context or second field"
            )
