"""`lapilli embed`: texts to vectors, a chunk at a time, here or on a Ray cluster."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from lapilli import ArgumentError
from lapilli.cli.common import FINE, add_engine_options, add_json_option, say
from lapilli.cli.status import BUILDING, status
from lapilli.io.readers import FORMATS, SUFFIXES, checked_unicode, read_rows
from lapilli.io.rows import Columns, Row
from lapilli.io.writers import write_results
from lapilli.models.jobs import Embedded, embed_rows, only_finite
from lapilli.models.placement import DTYPES
from lapilli.models.progress import progress_bar

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("texts", nargs="*", metavar="TEXT", help="without these or --input, read standard input")
    add("-i", "--input", type=Path, metavar="FILE", help="a file of texts, or - for standard input")
    add("-o", "--output", type=Path, metavar="FILE", help="a .npy, .jsonl or .parquet file")
    add("--model", default=DEFAULT_MODEL, help="a name on the Hugging Face Hub, or a folder")
    add("--dtype", default="float32", choices=DTYPES, help="the type of weights and activations")
    add("--format", choices=FORMATS, help="the input's; by default from its name, or else text")
    add("--column", metavar="NAME", help="the texts' column; by default text or sentence")
    add("--id-column", metavar="NAME", help="by default id, or else rows are numbered from 0")
    add("--encoding", help="the input's; by default it is detected")
    add("--ray", nargs="?", const="", metavar="ADDRESS", help="use that Ray cluster, or start one")
    add("--workers", type=int, metavar="N", help="with --ray; by default one for each GPU")
    add_engine_options(parser)
    add_json_option(parser)  # accepted as everywhere, though the output is JSON Lines already


def run(arguments: argparse.Namespace) -> int:
    source, output = (None if p == Path("-") else p for p in (arguments.input, arguments.output))
    if output and output.is_file() and _is_input(output, source):
        raise ArgumentError(f"--output {output} would replace the input")
    if arguments.workers is not None and (arguments.ray is None or arguments.workers < 1):
        raise ArgumentError(f"--workers {arguments.workers}: needs --ray, and must be 1 or more")
    rows = _given_rows(arguments) or _file_rows(arguments, source)
    task = f"loading {arguments.model}, and {BUILDING}"
    with status(task) as line, progress_bar("texts", None, shown=True) as bar:
        if arguments.texts in ([], ["-"]) and source is None and sys.stdin.isatty():
            line.end()  # the user is typing

        def advance(count: int) -> None:
            line.end()
            bar.update(count)

        with closing(_embedded(arguments, rows, advance)) as results:
            write_results(output, only_finite(results))
    if output:
        say(f"wrote {output}")
    return FINE


def _is_input(output: Path, source: Path | None) -> bool:
    if source is not None:
        return output.samefile(source) or source.resolve() in output.resolve().parents
    try:
        return os.path.samestat(output.stat(), os.fstat(0))
    except OSError:  # standard input is closed
        return False


def _given_rows(arguments: argparse.Namespace) -> Iterator[Row] | None:
    texts: list[str] = arguments.texts
    if texts in ([], ["-"]):
        return None
    for text in texts:
        # Embedding a file's name would succeed, and be a silent mistake.
        if Path(text).suffix.lower() in SUFFIXES and (" " not in text or os.path.exists(text)):
            raise ArgumentError(
                f"{text} looks like a file; read it with --input {text} (to embed the name "
                "itself, give it on standard input)"
            )
    for option in ("input", "format", "column", "id_column", "encoding"):
        if getattr(arguments, option) is not None:
            raise ArgumentError(f"give either texts or --{option.replace('_', '-')}, not both")
    return (Row(n, checked_unicode(text, f"text {n + 1}")) for n, text in enumerate(texts))


def _file_rows(arguments: argparse.Namespace, source: Path | None) -> Iterator[Row]:
    if source is None and sys.stdin is None:
        raise ArgumentError("standard input is closed; give texts or --input")
    if source is None and sys.stdin.isatty():
        say("type one text on each line, and end with Ctrl-D")
    columns = Columns(arguments.column, arguments.id_column)
    return read_rows(source, arguments.format, columns, arguments.encoding)


def _embedded(
    arguments: argparse.Namespace, rows: Iterator[Row], advance: Callable[[int], object]
) -> Embedded:
    options = {name: getattr(arguments, name) for name in ("model", "dtype", "device", "binding")}
    if arguments.ray is None:
        return embed_rows(rows, advance, **options)
    from lapilli.ray.job import embed_rows_on

    return embed_rows_on(arguments.ray, arguments.workers, rows, advance, **options)
