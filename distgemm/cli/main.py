"""The program: its commands, and how errors become messages and exit statuses."""

import ast
import signal
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import click

from distgemm import ops
from distgemm.cli import bench, cluster, demo, doctor, jobs, plan, run
from distgemm.cli.printing import tell
from distgemm.core import signals, streams
from distgemm.core.errors import DistgemmError, JobFailed
from distgemm.core.version import VERSION

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Program(click.Group):
    """A group that adds the operations' commands only when it needs them.

    They come from the registry, whose import of NumPy would treble the time of `distgemm --help`.
    """

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.commands:
            self._add_operations()
        return self.commands.get(cmd_name)

    def list_commands(self, ctx: click.Context) -> list[str]:
        self._add_operations()
        return sorted(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """List each command with its first sentence, which click would cut short."""
        is_loaded = "distgemm.ops.registry" in sys.modules  # a caller may have registered more
        if is_loaded:
            self._add_operations()
        listed = [*self.commands.values(), *(() if is_loaded else _operation_stubs())]
        with formatter.section("Commands"):
            formatter.write_dl(sorted((str(x.name), x.get_short_help_str(200)) for x in listed))

    def _add_operations(self) -> None:
        from distgemm.cli import operations

        for command in operations.commands():
            self.add_command(command)


def _operation_stubs() -> Iterator[click.Command]:
    """Yield the name and help of each built-in operation, from its source and without an import.

    An operation's `build` is a public function of `ops/*/signatures.py` that takes `precision`.
    """
    for path in Path(ops.__file__).parent.glob("*/signatures.py"):
        for node in ast.parse(path.read_bytes()).body:
            if (
                isinstance(node, ast.FunctionDef)
                and not node.name.startswith("_")
                and any(keyword.arg == "precision" for keyword in node.args.kwonlyargs)
            ):
                yield click.Command(node.name.replace("_", "-"), help=ast.get_docstring(node))


@click.group(
    cls=_Program,
    commands=[
        *(run.run, cluster.cluster, jobs.jobs, jobs.cancel),
        *(plan.plan, bench.bench, doctor.doctor, demo.demo),
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(VERSION, message="distgemm %(version)s")
def program() -> None:
    """Dense and sparse matrix products and convolutions across GPUs, on Dask and cuBLAS."""


def main() -> NoReturn:
    """Run the program, and exit with its status. An expected error prints no traceback."""
    warnings.showwarning = _show_warning
    try:
        with signals.exiting_on((*signals.STOPPING, signal.SIGHUP)):
            status = program.main(prog_name="distgemm", standalone_mode=False)
    except SystemExit as stop:
        if stop.code == signals.STOPPED:
            tell("distgemm: stopped by a signal; run the same command to go on")
        raise
    except click.ClickException as error:
        error.show()
        status = BAD_INPUT
    except (click.Abort, KeyboardInterrupt):
        tell("distgemm: interrupted")
        status = INTERRUPTED
    except DistgemmError as error:
        for line in (error, *getattr(error, "__notes__", ())):
            tell(f"distgemm: error: {line}")
        status = FAILED if isinstance(error, JobFailed) else BAD_INPUT
    except OSError as error:
        tell(f"distgemm: error: {error}")
        status = FAILED
    finally:
        streams.flush_log()
    sys.exit(status or 0)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    tell(f"distgemm: warning: {message}")
