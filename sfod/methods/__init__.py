"""What happens around the training steps. Most methods are a recipe over the one `Method`."""

from sfod.methods.base import Method, build_method, open_domains
from sfod.methods.default.consensus import Consensus, Guarded
from sfod.methods.domains import Domains
from sfod.methods.guard import Guard

__all__ = [
    "Consensus",
    "Domains",
    "Guard",
    "Guarded",
    "Method",
    "build_method",
    "open_domains",
]
