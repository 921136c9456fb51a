"""Measures a model on labelled patients that it was not trained on, and validates it. Start at `run`."""
