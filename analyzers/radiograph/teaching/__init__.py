"""How the frontal-chest check is made: `python -m analyzers.radiograph.teaching --help`."""
