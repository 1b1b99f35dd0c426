"""One command for each operation."""

from collections.abc import Sequence
from typing import Any

import click

from distgemm.cli import options
from distgemm.cli.printing import check_report_path, tell, write_report

_job_options = options.together(
    [
        click.option("-o", "--out", metavar="FILE", help="The .npy file to write."),
        click.option("--out-dtype", metavar="TYPE", help="The result's type, as float32."),
        click.option("--precision", metavar="NAME", help="full (the default), tf32 or 3m."),
        click.option("--tasks", type=int, metavar="N", help="Cut into at least this many tasks."),
        click.option("--name", help="A label for the progress bar and the report."),
        options.engine,
        click.option("--report", metavar="FILE", help="Write the report, or the plan, as JSON."),
        click.option("--dry-run", is_flag=True, help="Print the plan, and compute nothing."),
        click.option("--progress", is_flag=True, help="Show progress even without a terminal."),
        click.option("-q", "--quiet", is_flag=True, help="Print only errors and warnings."),
    ]
)
_FLAG = click.Choice(["N", "T", "C"], case_sensitive=False)


@click.command()
@click.argument("a")
@click.argument("b")
@_job_options
def matmul(a: str, b: str, **flags: Any) -> None:
    """A @ B of two .npy files, as numpy.matmul."""
    _run("matmul", (a, b), **flags)


@click.command()
@click.argument("a")
@click.argument("b")
@click.argument("c", required=False)
@click.option("--alpha", type=options.number, metavar="NUMBER", help="Scales the product.")
@click.option("--beta", type=options.number, metavar="NUMBER", help="Scales C.")
@click.option("--trans-a", type=_FLAG, help="T transposes A, and C also conjugates it.")
@click.option("--trans-b", type=_FLAG, help="The same for B.")
@_job_options
def gemm(a: str, b: str, c: str | None, **flags: Any) -> None:
    """alpha * op(A) @ op(B) + beta * C of .npy files."""
    if c is None and flags["beta"]:
        tell("distgemm: warning: --beta has no effect without C")
    _run("gemm", (a, b, c), **flags)


@click.command("matmul-integer")
@click.argument("a")
@click.argument("b")
@click.argument("zero_points", nargs=-1, metavar="[A_ZERO_POINT [B_ZERO_POINT]]")
@click.option(
    "--a-zero-point",
    type=options.integers_or_path,
    metavar="N[,N...]|FILE",
    help="One value, or one for each row of A.",
)
@click.option(
    "--b-zero-point",
    type=options.integers_or_path,
    metavar="N[,N...]|FILE",
    help="One value, or one for each column of B.",
)
@_job_options
def matmul_integer(a: str, b: str, zero_points: Sequence[str], **flags: Any) -> None:
    """The int32 product of 8-bit .npy files, less their zero points."""
    _run("matmul_integer", (a, b, *map(options.integers_or_path, zero_points)), **flags)


COMMANDS = (matmul, gemm, matmul_integer)


def _run(
    op: str,
    operands: Sequence[Any],
    report: str | None,
    dry_run: bool,
    progress: bool,
    quiet: bool,
    **flags: Any,
) -> None:
    if flags["out"] is None and not dry_run:
        raise click.UsageError("Missing option '-o' / '--out'.", click.get_current_context())
    if flags["out"] == "-":
        raise click.UsageError("The result cannot go to standard output; give -o a file name.")
    from distgemm.engine import Engine
    from distgemm.request import make_request

    settings = [flags.pop(name) for name in options.ENGINE_FLAGS]
    keywords = {name: value for name, value in flags.items() if value is not None}
    # Bad input is refused here, before the seconds that a cluster takes to start.
    request = make_request(op, operands, keywords)
    if "out" in keywords:
        request.output()
    if report is not None:
        files = [flags[key] for key in flags if key == "out" or key in request.specs]
        check_report_path(report, [*operands, *files])

    with Engine(*settings) as engine:
        if dry_run:
            plan = engine.plan(op, *operands, **keywords)
            click.echo(plan)
            summary = plan.to_json()
        else:
            shown = False if quiet else progress or None
            getattr(engine, op)(*operands, **keywords, progress=shown)
            assert engine.last_report is not None
            summary = engine.last_report.to_json()
            if not quiet:
                tell(str(engine.last_report))
    if report is not None:
        write_report(report, summary)
