# SPDX-License-Identifier: MIT
"""What the wrappers of all parts share."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn, Self, TypeAlias, TypeVar, cast

from . import _core

Path: TypeAlias = str | os.PathLike[str]
"""The path of a file or a folder."""
T = TypeVar("T")
Constructor = TypeVar("Constructor", bound=Callable[..., None])


class Resource:
    """An object that owns a handle of the library. It is closed when it is garbage collected."""

    def __init__(self, handle: _core.Handle) -> None:
        self._handle = handle

    def close(self) -> None:
        """Close the object. Calls that other threads are waiting in raise ValueError."""
        self._handle.close()

    @property
    def closed(self) -> bool:
        """Whether the object has been closed."""
        return self._handle.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} belongs to its process, and cannot be pickled")


def made_by(calls: str) -> Callable[[Constructor], Constructor]:
    """Mark a constructor that takes a handle, so that a user who calls it is told what to call."""

    def decorate(constructor: Constructor) -> Constructor:
        @functools.wraps(constructor)
        def check(self: object, *arguments: object, **options: object) -> None:
            if not (arguments and isinstance(arguments[0], _core.Handle)):
                raise TypeError(f"a {type(self).__name__} cannot be made directly; call {calls}")
            constructor(self, *arguments, **options)

        return cast(Constructor, check)

    return decorate


@contextlib.contextmanager
def renaming(**arguments: str) -> Iterator[None]:
    """In an error message from the library, replace each C name with the Python argument."""

    def rename(text: str) -> str:
        for name, argument in arguments.items():
            text = text.replace(name, argument)
        return text

    try:
        yield
    except (OSError, ValueError) as error:
        error.args = tuple(rename(each) if isinstance(each, str) else each for each in error.args)
        if isinstance(error, OSError) and error.strerror:
            error.strerror = rename(error.strerror)
        raise


def choose(what: str, name: str, choices: Mapping[str, T]) -> T:
    """Look up a name that the user has given."""
    try:
        return choices[name]
    except (KeyError, TypeError):
        raise ValueError(f"{what} must be one of {', '.join(choices)}, not {name!r}") from None


def check_timeout(timeout: float | None) -> None:
    """For a call that starts something, and only then waits for it."""
    if timeout is not None and (math.isnan(timeout) or timeout < 0):
        raise ValueError(f"a time must be 0 or more seconds, or None, not {timeout!r}")


def flag_if_given(value: object, flag: int) -> int:
    """The library has a flag for each option of which zero is a real value."""
    return 0 if value is None else flag


def optional_path(path: Path | None) -> str | None:
    return None if path is None else os.fspath(path)


def optional_index(index: int) -> int | None:
    """The library writes -1 for no node, no GPU or no parent."""
    return None if index < 0 else index


def index_of(what: str, number: int | None) -> int:
    """The library takes -1 for None, which a caller must not pass by mistake."""
    if number is not None and number < 0:
        raise ValueError(f"the {what} must be 0 or more, or None, not {number}")
    return -1 if number is None else number


def lines(text: str) -> tuple[str, ...]:
    return tuple(text.splitlines())
