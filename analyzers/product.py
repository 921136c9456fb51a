"""The product's name and version, as written in result objects. The node recognises its objects by name."""

from importlib.metadata import version

MANUFACTURER = "Parenchyma"
MODEL_NAME = "Parenchyma"
VERSION = version("parenchyma")
