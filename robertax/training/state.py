"""The shapes of a model's weights and moments, and where on a mesh they lie."""

import jax
import numpy as np
from jax.sharding import Mesh

from robertax.growth import Growth, grow_optimizer_state, grow_params
from robertax.models.architecture import Architecture
from robertax.models.model import Model
from robertax.models.parameters import Params
from robertax.optim.optimizer import State, make_optimizer
from robertax.parallel.mesh import AnyMesh
from robertax.parallel.sharding import state_shardings
from robertax.parallel.transfer import place
from robertax.settings import OptimizerSettings


class StateLayout:
    def __init__(
        self,
        architecture: Architecture,
        settings: OptimizerSettings,
        mesh: AnyMesh,
        precision: str = "float32",
    ):
        records = Model(architecture).records
        self._mesh, self.optimizer = mesh, make_optimizer(settings, records, mesh, precision)
        self.optimizer_name = settings.name
        params = {name: jax.ShapeDtypeStruct(record.shape, np.float32) for name, record in records.items()}
        shapes = {"params": params, "optimizer": jax.eval_shape(self.optimizer.init, params)}
        self.shardings = state_shardings(shapes, records, mesh)
        self.abstract = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, self.shardings)

    def new(self, params: Params) -> State:
        params = place(params, self.shardings["params"])
        moments = jax.jit(self.optimizer.init, out_shardings=self.shardings["optimizer"])(params)
        return {"params": params, "optimizer": moments}

    def grown(self, smaller: State, growth: Growth, carry_moments: bool) -> State:
        assert isinstance(self._mesh, Mesh)
        params = grow_params(smaller["params"], growth, self._mesh)
        if not carry_moments:
            return self.new(params)
        # Every statistic of ours is carried, so the fresh ones need only their shapes.
        moments = grow_optimizer_state(smaller["optimizer"], growth, self.abstract["optimizer"])
        return {"params": params, "optimizer": moments}


def place_params(params: Params, architecture: Architecture, mesh: AnyMesh) -> Params:
    return place(params, state_shardings(params, Model(architecture).records, mesh))
