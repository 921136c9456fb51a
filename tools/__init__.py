"""Scripts that make the shipped weights. See README.md in this folder."""
