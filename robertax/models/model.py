"""The bridge between Flax modules and plain dicts of arrays."""

import math
from typing import Any

from flax import nnx

from robertax.models.architecture import Architecture
from robertax.models.parameters import Params, Records
from robertax.models.transformer import Execution, Transformer


class Model:
    """A transformer without values."""

    def __init__(self, architecture: Architecture, execution: Execution | None = None):
        self.architecture, self.execution = architecture, execution or Execution()
        self._graph, state = nnx.split(Transformer(architecture, self.execution))
        declared = nnx.to_flat_state(state)
        self._paths = {".".join(map(str, path)): path for path, _ in declared}
        self.records: Records = {name: p.record for name, (_, p) in zip(self._paths, declared, strict=True)}

    @property
    def size(self) -> int:
        return sum(math.prod(record.shape) for record in self.records.values())

    @property
    def compiler_options(self) -> dict[str, Any]:
        """What its kernels need of any function that is compiled around it."""
        return dict(self.execution.attention.compiler_options)

    def bind(self, params: Params) -> Transformer:
        state = nnx.from_flat_state({path: nnx.Param(params[name]) for name, path in self._paths.items()})
        return nnx.merge(self._graph, state)
