"""Lifelong pretraining: stages, replay memory, baselines, and the measures of forgetting."""
