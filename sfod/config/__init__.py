"""One config system: detectron2's, with an `SFOD` node, recipes and safe loading."""

from sfod.config.assemble import (
    adaptation_config,
    data_config,
    recipe_value,
    shipped_value,
    training_config,
    with_recipe,
)
from sfod.config.defaults import add_sfod_config
from sfod.config.yaml_files import recipe_names

__all__ = [
    "adaptation_config",
    "add_sfod_config",
    "data_config",
    "recipe_names",
    "recipe_value",
    "shipped_value",
    "training_config",
    "with_recipe",
]
