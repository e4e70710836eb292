"""Components by name. A config holds each as `name: {argument: value}`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sfod.errors import SfodError, nearest


class Registry(dict[str, Callable[..., Any]]):
    """Classes and functions of one kind.

    Args:
        kind: what an entry is called in messages.
        applied: a function registered here takes its input first and its config arguments after,
            so building it binds the arguments instead of calling it.
    """

    def __init__(self, kind: str, applied: bool = False) -> None:
        super().__init__()
        self.kind = kind
        self.applied = applied
        self.listeners: list[Callable[[str], None]] = []  # told each new name

    def register[T: Callable[..., Any]](self, name: str | None = None) -> Callable[[T], T]:
        """Decorator that adds a class or function under `name`, by default its own.

        It replaces one from the same module, as when a notebook's cell is run again.
        """
        if callable(name):
            raise SfodError(f"Register a {self.kind} with `.register()`, parentheses included.")

        def add(component: T) -> T:
            key = name or component.__name__
            known = self.get(key)
            if known is not None and _home(known) != _home(component):
                raise SfodError(f"A {self.kind} named '{key}' is already registered.")
            self[key] = component
            for listener in self.listeners if known is None else ():
                listener(key)
            return component

        return add

    def __missing__(self, name: str) -> Callable[..., Any]:
        raise SfodError(
            f"Unknown {self.kind} '{name}'. {nearest(name, self)}\n"
            f"If it is your own, name its file in SFOD.IMPORTS."
        )

    def build(self, name: str, arguments: Mapping[str, Any], **offered: Any) -> Any:
        """Make a component from its config arguments and the `offered` values that it names."""
        component = self[name]
        bind = self.applied and inspect.isfunction(component)
        signature = inspect.signature(component)
        known = list(signature.parameters)[bind:]
        values = {key: value for key, value in offered.items() if key in known} | dict(arguments)
        try:
            signature.bind(*[None] * bind, **values)
        except TypeError as error:
            takes = ", ".join(key for key in known if key not in offered) or "no arguments"
            raise SfodError(f"The {self.kind} '{name}': {error}. It takes {takes}.") from error
        try:
            return partial(component, **values) if bind else component(**values)
        except (TypeError, ValueError) as error:
            raise SfodError(f"The {self.kind} '{name}' with {dict(arguments)}: {error}") from error


def _home(component: Callable[..., Any]) -> str | None:
    return getattr(component, "__module__", None)


def enabled(components: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A config mapping's components in order, without those switched off by `null`."""
    return {name: dict(args) for name, args in components.items() if args is not None}


LOSSES = Registry("loss", applied=True)
VIEWS = Registry("view", applied=True)
LABELERS = Registry("pseudo-labeller", applied=True)
DISCRIMINATORS = Registry("discriminator")
LAYERS = Registry("layer")
METHODS = Registry("method")
TEACHERS = Registry("teacher")
BACKBONES = Registry("backbone")
DATASETS = Registry("data set")
ADAPTERS = Registry("adapter")
HOOKS = Registry("hook")
