"""The step, the loop, the feed, checkpoints and metrics."""
