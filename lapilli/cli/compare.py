"""`lapilli compare`: whether a GGUF file is a sound conversion of its original."""

import argparse

from lapilli.cli import common, generation
from lapilli.cli.status import status
from lapilli.models import compare_conversion


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit status is 0 for a sound file, 1 for a fault, and 2 for bad input."
    add = parser.add_argument
    add("model", metavar="MODEL", help=generation.MODEL_HELP)
    about = "the original that transformers loads: a folder, or OWNER/NAME on the Hugging Face Hub"
    add("--reference", required=True, metavar="NAME", help=about)
    add("--filename", help="the GGUF file to take from the hub or the folder")
    add("--prompt", metavar="TEXT", help="the text to run, of up to 512 tokens")
    common.add_engine_options(parser)
    common.add_json_option(parser)


def run(arguments: argparse.Namespace) -> int:
    options = {"prompt": arguments.prompt, "filename": arguments.filename}
    with (
        generation.errors_with_flags(arguments),
        status(f"comparing {arguments.model} with {arguments.reference}", since=arguments.started),
        generation.open_engine(arguments.device, arguments.binding) as engine,
    ):
        report = compare_conversion(arguments.model, arguments.reference, engine, **options)
    if arguments.json:
        common.print_json(report.document())
    else:
        print(report)
    return common.FINE if report.ok else common.FAULT
