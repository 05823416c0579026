"""A lifelong run's folder. Each stage in it, and each recovery, is an ordinary run."""

from collections.abc import Sequence
from pathlib import Path

from data_pipeline.errors import UserError
from data_pipeline.rows import Rows
from data_pipeline.tokenizers import Vocabulary
from robertax.continual.memory import StoredRows
from robertax.continual.prompts import with_prompt
from robertax.models.architecture import Architecture
from robertax.recipes import DECLARED
from robertax.training.run_folder import OBJECTIVE, RunFolder


class LifelongFolder(RunFolder):
    kind = "lifelong"
    resuming = "keep its settings (lifelong.stage_lengths gives a new stage other steps)"

    @property
    def known(self) -> list[str]:
        return self._manifest.get("known", [])

    @property
    def domains(self) -> list[str]:
        return self._manifest.get("domains", [])

    @property
    def start(self) -> RunFolder:
        """A copy of the `--init` model, with its perplexity on what it knows."""
        return RunFolder(self.path / "stages" / "0-start")

    def stage(self, number: int, domain: str) -> RunFolder:
        return RunFolder(self.path / "stages" / f"{number}-{domain}")

    def recovery(self, number: int, domain: str) -> RunFolder:
        return RunFolder(self.path / "stages" / f"{number}-{domain}.recovery")

    def rows_of(self, domain: str) -> Path:
        return self.path / "domains" / domain

    def rows(self, domain: str, name: str, model: Architecture, vocabulary: Vocabulary) -> Rows:
        """A domain's `memory` or `validation`, with the prompt that `model` has for it."""
        return with_prompt(StoredRows(self.rows_of(domain), name), domain, model, vocabulary)

    def runs(self) -> list[tuple[int, RunFolder]]:
        """In order, each with the number of its stage."""
        runs = [(0, self.start)]
        for number, domain in enumerate(self.domains, 1):
            runs += [(number, self.recovery(number, domain)), (number, self.stage(number, domain))]
        return runs

    def begun(self) -> list[tuple[int, RunFolder]]:
        return [(number, run) for number, run in self.runs() if run.has_begun]

    @property
    def has_begun(self) -> bool:
        return bool(self._manifest) and bool(self.begun())

    @property
    def begun_domains(self) -> list[str]:
        """Those that can no longer change, the known ones first."""
        return self.known + self.domains[: self.begun()[-1][0]] if self.has_begun else []

    def require_order(self, known: Sequence[str], domains: Sequence[str]) -> None:
        begun = self.begun_domains[len(self.known) :]
        if self.has_begun and (list(known) != self.known or list(domains[: len(begun)]) != begun):
            options = [f"--known {name}=..." for name in self.known] + [
                f"--domain {name}=..." for name in begun
            ]
            raise UserError(
                f"{self.path} was started with {' '.join(options) or 'no --known'}: "
                "repeat that, in that order, and add any new --domain at the end. "
                "The text of a finished stage need not exist"
            )

    def _is_adjustable(self, name: str) -> bool:
        return name == OBJECTIVE or (name.startswith("optimizer.") and DECLARED[name].metadata["adjustable"])

    def list_domains(self, known: Sequence[str], domains: Sequence[str]) -> None:
        self._record(known=list(known), domains=list(domains), result=None)
