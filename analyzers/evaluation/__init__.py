"""How well a model does on labelled patients that it never saw, and whether that validates it."""
