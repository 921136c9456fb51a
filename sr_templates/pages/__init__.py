"""Pictures of a result, drawn with Pillow."""
