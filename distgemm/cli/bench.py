"""`distgemm bench`: this machine's figures beside its limits and its peers."""

import sys

import click

from distgemm.cli import options
from distgemm.cli.cublas_function import cublas_function
from distgemm.cli.printing import check_report_path, tell, write_report
from distgemm.core.errors import JobFailed

WORKS = (
    "gemm",
    "conv",
    "spmm",
    "csr",
    "einsum",
    "topk",
    "grouped",
    "float8",
    "gram",
    "resident",
    "layers",
    "scale",
    "workers",
    "safeguards",
    "monitoring",
    "jobs",
)


@click.group(invoke_without_command=True, subcommand_metavar="[cublas-function ...]")
@options.backend
@options.workers
@click.option(
    "--repeats",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="N",
    help="Timed runs of each contender, after one to warm up.",
)
@click.option(
    "--only",
    type=click.Choice(WORKS),
    multiple=True,
    help="Measure only this kind of work. May be repeated.",
)
@click.option(
    "--shapes",
    metavar="FILE",
    help="Measure this list instead: SuperBench's JSON, or one of DeepBench's tables as CSV.",
)
@click.option("--dtype", default="float32", show_default=True, help="Of the shapes in a table.")
@click.option("--quick", is_flag=True, help="Use small sizes, only to check that everything runs.")
@click.option(
    "--directory",
    type=click.Path(exists=True, file_okay=False, writable=True),
    help="Where the file-to-file rows keep their files.",
)
@click.option(
    "-o",
    "--report",
    default="distgemm-bench.json",
    show_default=True,
    metavar="FILE",
    help="Where to write the figures as JSON.",
)
def bench(
    backend: str,
    workers: int | None,
    repeats: int,
    only: tuple[str, ...],
    shapes: str | None,
    dtype: str,
    quick: bool,
    directory: str | None,
    report: str,
) -> None:
    """Measure distgemm beside this machine's floor and the peers that are installed."""
    if options.defers_to_subcommand():
        return
    if shapes is not None and (only or quick):
        raise click.UsageError("--shapes says what to measure; leave --only and --quick out.")
    if shapes is None and options.given({"dtype": dtype}):
        raise click.UsageError("--dtype applies only to --shapes.")
    from distgemm.bench import shape_lists, suite, table
    from distgemm.bench.results import Results

    check_report_path(report, [shapes])
    cases = () if shapes is None else tuple(shape_lists.read(shapes, dtype))
    settings = suite.Settings(backend, workers, repeats, only or WORKS, quick, directory, cases)
    results = Results()
    try:
        suite.run(settings, results, tell)
    except BaseException:
        results.skipped.append("all that would have followed (the benchmark ended early)")
        raise
    finally:
        if results.timings or not sys.exception():
            click.echo(table.render(results))
            write_report(report, results.to_json())
    if wrong := [f"{t.contender} on {t.work}" for t in results.timings if not t.correct]:
        raise JobFailed(f"wrong results from {'; '.join(wrong)}")


bench.add_command(cublas_function)
