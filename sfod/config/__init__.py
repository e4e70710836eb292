"""One config system: detectron2's, with an `SFOD` node, recipes and safe loading."""

from sfod.config.assemble import (
    adaptation_config,
    data_config,
    recipe_component,
    shipped_value,
    training_config,
)
from sfod.config.defaults import add_sfod_config
from sfod.config.files import recipe_names

__all__ = [
    "adaptation_config",
    "add_sfod_config",
    "data_config",
    "recipe_component",
    "recipe_names",
    "shipped_value",
    "training_config",
]
