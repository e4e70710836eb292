"""The text of `sfod list`. `make list` stores it in `sfod_cli`, and a test keeps that current."""

import textwrap

from sfod import registry
from sfod.config.yaml_files import recipe_names, recipe_summary


def listing() -> str:
    """The recipes, and every registered component by kind."""
    lines = ["Methods", *(f"  {name:<19}{recipe_summary(name)}" for name in recipe_names())]
    kinds = {
        "Losses": registry.LOSSES,
        "Views": registry.VIEWS,
        "Layers": registry.LAYERS,
        "Pseudo-labellers": registry.LABELERS,
        "Discriminators": registry.DISCRIMINATORS,
        "Teachers": registry.TEACHERS,
        "Method classes": registry.METHODS,
        "Backbones, besides detectron2's": registry.BACKBONES,
        "Models": registry.ADAPTERS,
        "Data sets": registry.DATASETS,
    }
    for title, components in kinds.items():
        names = textwrap.fill(", ".join(sorted(components)), 98)
        lines += ["", title, textwrap.indent(names, "  ")]
    return "\n".join(lines)


if __name__ == "__main__":
    print(listing())
