"""The catalogue of published methods: one folder a paper, with its code and its recipes.

Importing this package registers every component in it. Nothing else in sfod imports from it.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
