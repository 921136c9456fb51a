"""Training a model on labelled cases."""
