"""Trained models: their tasks, their cards and folders, and inference. Only `inference` imports torch."""
