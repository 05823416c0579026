"""Pure functions from a model's parameters, and its optimizer's state, to those of a larger model."""

from robertax.growth.plan import Growth, plan_growth
from robertax.growth.trees import grow_optimizer_state, grow_params

__all__ = ["Growth", "grow_optimizer_state", "grow_params", "plan_growth"]
