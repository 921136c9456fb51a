"""Trains a model on labelled cases. Start at `trainer.Trainer`."""
