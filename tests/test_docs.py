"""The manual's `python` blocks run, its commands parse, and its links lead on.

A `py` block needs a server or a cluster, and runs among their tests.
"""

import argparse
import importlib
import os
import re
import shlex
import subprocess
import sys

import pytest

from lapilli import ops
from tests.manual import ROOT, blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return blocks(page, "python")


def as_parameter(page):
    downloads = re.search("from_pretrained|hf_hub_download|HuggingFaceTB/", "".join(examples(page)))
    marks = [pytest.mark.pretrained, pytest.mark.turns(1)] if downloads else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [as_parameter(page) for page in PAGES if examples(page)])
def test_the_examples_run(page, tmp_path):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(examples(page)))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert subprocess.run([sys.executable, script], cwd=tmp_path, env=environment).returncode == 0


def test_the_commands_parse():
    shell = "".join(block for page in PAGES for block in blocks(page, "sh"))
    commands = re.findall(r"(?:^|\| )lapilli (.*)", shell, re.MULTILINE)
    assert len(commands) > 20
    for name, *words in (shlex.split(command, comments=True) for command in commands):
        parser = argparse.ArgumentParser(f"lapilli {name}")
        importlib.import_module(f"lapilli.cli.{name}").configure(parser)
        parser.parse_args(words)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text().lower(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_operator_table_is_the_importers():
    from scripts import onnx_operators

    assert onnx_operators.table() in onnx_operators.PAGE.read_text()


def test_the_op_reference_is_the_docstrings():
    from scripts import op_reference

    assert op_reference.PAGE.read_text() == op_reference.page()
    assert [name for name in ops.__all__ if not getattr(ops, name).__doc__] == []
