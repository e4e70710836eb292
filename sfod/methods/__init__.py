"""What happens around the training steps. Most methods are a recipe over the one `Method`."""

from sfod.methods.base import Method, build_method
from sfod.methods.domains import Domains
from sfod.methods.guard import Guarded

__all__ = ["Domains", "Guarded", "Method", "build_method"]
