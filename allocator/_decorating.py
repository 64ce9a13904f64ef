"""Running a function inside a context."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def decorate(
    function: Function, context: AbstractContextManager[object], kind: str, usage: str
) -> Function:
    """Wrap a function so that it runs inside `context`. Unlike `ContextDecorator`, this covers a
    coroutine's body, and refuses a generator."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(
            f"a {kind} cannot decorate a generator, whose body runs after the call has returned; "
            f"use `with {usage}:` between its yields"
        )

    async def awaiting(*arguments: Any, **keywords: Any) -> Any:
        with context:
            return await function(*arguments, **keywords)

    def calling(*arguments: Any, **keywords: Any) -> Any:
        with context:
            return function(*arguments, **keywords)

    wrapper = awaiting if inspect.iscoroutinefunction(function) else calling
    return cast("Function", functools.wraps(function)(wrapper))
