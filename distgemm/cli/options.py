"""Flags that several commands share, and the types of their values."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import click
from click.core import ParameterSource

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]


def together(options: Sequence[Decorator]) -> Decorator:
    def apply(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return apply


class FloatRange(click.FloatRange):
    """Click's own takes NaN, which is beyond neither bound."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


def integers(text: str) -> int | list[int]:
    try:
        values = [int(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} is not an integer, or a list such as 2,2") from None
    return values if len(values) > 1 else values[0]


def integers_or_path(text: str) -> int | list[int] | str:
    try:
        return integers(text)
    except ValueError:
        return text


def zero_point(operand: str, each: str | None) -> Decorator:
    return click.option(
        f"--{operand}-zero-point",
        type=integers_or_path,
        metavar="N[,N...]|FILE" if each else "N|FILE",
        help=f"One value, or one for each {each}." if each else "One value.",
    )


backend = click.option(
    "--backend",
    type=click.Choice(["auto", "cuda", "cpu"], case_sensitive=False),
    default="auto",
    help="Where to compute. By default on GPUs if there are any.",
)
workers = click.option(
    "--workers", type=click.IntRange(min=1), metavar="N", help="How many workers to start or use."
)
memory_limit = click.option(
    "--memory-limit", metavar="SIZE", help="Working memory of one worker, as 4GiB."
)
planning = together(
    [
        click.option("--out-dtype", metavar="TYPE", help="The result's type, as float32."),
        click.option(
            "--precision", metavar="NAME", help="full (the default), emulated, tf32 or 3m."
        ),
        click.option("--tasks", type=int, metavar="N", help="Cut into at least this many tasks."),
    ]
)
engine = together(
    [
        click.option(
            "--scheduler",
            metavar="ADDRESS|FILE",
            help="Use a running Dask cluster, and leave it running.",
        ),
        backend,
        workers,
        memory_limit,
        click.option("--host-memory-limit", metavar="SIZE", help="Staging memory of one worker."),
        click.option(
            "--protocol",
            type=click.Choice(["tcp", "ucx"], case_sensitive=False),
            help="Dask's protocol between workers.",
        ),
    ]
)


def pop_engine_arguments(flags: dict[str, Any]) -> dict[str, Any]:
    """Takes the flags of `engine` out, as the arguments of an `Engine`."""
    names = ("backend", "workers", "memory_limit", "host_memory_limit", "protocol")
    return {"cluster": flags.pop("scheduler"), **{name: flags.pop(name) for name in names}}


def given(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were on the command line."""
    source = click.get_current_context().get_parameter_source
    return {key: flags[key] for key in flags if source(key) is not ParameterSource.DEFAULT}


def defers_to_subcommand() -> bool:
    """For a group that is a command too, and whose flags must not be dropped in silence."""
    context = click.get_current_context()
    if context.invoked_subcommand and given(context.params):
        raise click.UsageError(f"Give the flags after '{context.invoked_subcommand}'.", context)
    return context.invoked_subcommand is not None
