"""How a config names a method: a built-in one with its settings, or a function in the user's own file."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field

from fedledger.config.loading import check_settings, suggestion
from fedledger.errors import BadInput
from fedledger.protocol.document import Document
from fedledger.user_code.loading import load_module


class Section(Document):
    """A table of settings, which takes no value of a wrong type."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)


Kind = TypeVar("Kind", bound=Section)


class Method(Section):
    """A rule, a screen or the like: its name, or `file.py:function`, and its settings."""

    model_config = ConfigDict(extra="allow")

    use: str = Field(description='name the method, as in { use = "multi-krum", hostile = 4 }')

    @property
    def settings(self) -> dict[str, Any]:
        """The keys beside `use`."""
        return dict(self.model_extra or {})

    def __str__(self) -> str:
        return " ".join([self.use, *(f"{key}={value}" for key, value in self.settings.items())])

    def build(self, known: Mapping[str, type[Kind]], key: str) -> Kind:
        """The built-in method of this name, with these settings. `key` is where the config names it."""
        if self.use not in known:
            raise BadInput(f"{key}: there is no method {self.use!r}; {suggestion(self.use, known)}")
        return check_settings(self.settings, known[self.use], f"{key}: {self.use}")

    def own(self, folder: Path, key: str) -> Any:
        """Loads the function or class that it names in the user's file."""
        path, name = folder / str(self.file), self.use.rpartition(":")[2]
        found = getattr(load_module(path, key), name, None)
        if not callable(found):
            raise BadInput(f"{key}: {path} has no function {name}; write it as file.py:function")
        return found

    def function(self, folder: Path, key: str, arguments: Sequence[str]) -> Callable[..., Any]:
        """The user's function with these settings. It must take `arguments` first."""
        function = self.own(folder, key)
        try:
            inspect.signature(function).bind(*arguments, **self.settings)
        except TypeError as error:
            expected = ", ".join([*arguments, *self.settings])
            raise BadInput(f"{key}: {self.use}: {error}; it must take ({expected})") from None
        return partial(function, **self.settings)

    @property
    def file(self) -> str | None:
        """The user's file that it names, or None for a built-in method."""
        return self.use.rpartition(":")[0] or None


NamedMethod = Annotated[Method, BeforeValidator(lambda value: {"use": value} if isinstance(value, str) else value)]
