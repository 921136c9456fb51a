"""How the product names itself in the objects it writes, and so knows them when they come back."""

from importlib.metadata import version

MANUFACTURER = "Parenchyma"
MODEL_NAME = "Parenchyma"
VERSION = version("parenchyma")
