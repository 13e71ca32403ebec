"""llama.cpp's own converter to GGUF, in one process that serves a whole test run.

It needs a process of its own, because it brings a newer `gguf` package than the tests import.
`scripts/setup test` fetches it.
"""

import atexit
import contextlib
import functools
import json
import logging
import os
import subprocess
import sys
import traceback
from pathlib import Path

import pytest

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
SOURCE = _CACHE / "lapilli" / "llama.cpp-0.3.38"


def source(part=""):
    """Return a path within llama.cpp's source, or skip the test if that is not installed."""
    if not (SOURCE / "convert_hf_to_gguf.py").exists():
        pytest.skip("llama.cpp's source is not installed; run scripts/setup test")
    return SOURCE / part


def convert(folder, path, *flags, pre="smollm"):
    """Convert a transformers folder, by default to float32.

    `pre` names its pre-tokenizer. With None the converter finds that out, as for a real model.
    """
    arguments = [str(folder), "--outfile", str(path), "--outtype", "f32", *flags]
    process = _process(source())
    print(json.dumps([pre, arguments]), file=process.stdin, flush=True)
    failure = json.loads(process.stdout.readline() or '"the converter ended"')
    assert failure is None, failure
    return path


@functools.cache
def _process(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-P", __file__, str(folder)], **pipes)
    atexit.register(process.communicate)
    return process


def _serve(folder):
    sys.path[:0] = [folder, f"{folder}/gguf-py"]
    import convert_hf_to_gguf
    from conversion.base import TextModel

    find_pre_tokenizer = TextModel.get_vocab_base_pre
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        pre, sys.argv[1:] = json.loads(line)
        # It knows pre-tokenizers by a hash of their ids, and has never seen the tests' vocabulary.
        TextModel.get_vocab_base_pre = (lambda *_, pre=pre: pre) if pre else find_pre_tokenizer
        failure = None
        try:
            with contextlib.redirect_stdout(sys.stderr):
                convert_hf_to_gguf.main()
        except (Exception, SystemExit):
            failure = traceback.format_exc()
        for model in TextModel._model_classes[TextModel.model_type].values():
            model.no_mtp = False  # --no-mtp sets it on the class
        print(json.dumps(failure), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])
