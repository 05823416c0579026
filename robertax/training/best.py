"""The weights of a fine-tuning run's best epoch, with their score. They are replaced in one piece."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import safetensors

from data_pipeline.errors import UserError
from data_pipeline.folders import Json
from data_pipeline.storage.files import fetched, needing_room, replacing
from robertax.models.parameters import Params
from robertax.models.weights_file import save_weights
from robertax.parallel.hosts import is_leader, on_leader
from robertax.parallel.transfer import collect
from robertax.parallel.watchdog import SLOW, phase

BEST = "best.safetensors"


class BestWeights:
    def __init__(self, run: Path):
        self.path = run / BEST

    def record(self) -> Json | None:
        return on_leader(self._read_record)

    def load(self) -> tuple[Params, Json]:
        """With their record, from one open file, as a run that is training may replace it."""
        with (
            fetched(self.path.parent, (BEST,)) as folder,
            self._reporting("read"),
            safetensors.safe_open(folder / BEST, "np") as file,
        ):
            return file.get_tensors(), json.loads(file.metadata()["record"])

    def save(self, params: Params, record: Json) -> None:
        def write() -> None:
            size = sum(value.nbytes for value in arrays.values())
            with (
                needing_room(self.path, lambda: size),
                self._reporting("written"),
                replacing(self.path) as draft,
            ):
                save_weights(draft, arrays, {"record": json.dumps(record)})

        with phase("saving", SLOW):
            arrays = collect(params, is_leader())
            on_leader(write)

    def _read_record(self) -> Json | None:
        """From the header alone, which is its size and then JSON, as the rest may lie in a bucket."""
        if not self.path.exists():
            return None
        with self._reporting("read"), self.path.open("rb") as file:
            header = file.read(min(int.from_bytes(file.read(8), "little"), 10**8))
            return json.loads(json.loads(header)["__metadata__"]["record"])

    @contextmanager
    def _reporting(self, done: str) -> Iterator[None]:
        try:
            yield
        except (safetensors.SafetensorError, ValueError, KeyError) as error:
            raise UserError(f"{self.path} cannot be {done} ({error})") from None
