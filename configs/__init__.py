"""The shipped recipes, installed as robertax.configs."""
