"""A trace as a Python script that needs nothing but Lapilli."""

import base64
import io

from lapilli.trace.analysis import text
from lapilli.trace.format import writer
from lapilli.trace.format.records import Log

_DESCRIBED = 20
_TEMPLATE = '''\
"""Runs recorded Lapilli ops again, and exits with status 1 if one breaks its contract.

LAPILLI_DEVICE and LAPILLI_BINDING choose where. The values are in this file.
"""

{description}

import base64
import sys

import lapilli as lp


def main():
    trace = lp.Trace.load(base64.b64decode(TRACE))
    # The arrays are trace.ops[0].inputs[0].numpy(), and so on.
    with lp.Engine() as engine:
        report = trace.replay(engine, same_kernels=True).check()
    print(report)
    return 0 if report.ok else 1


TRACE = """
{payload}
"""

if __name__ == "__main__":
    sys.exit(main())
'''


def script(log: Log) -> str:
    file = io.BytesIO()
    writer.write(log, file)
    payload = base64.encodebytes(file.getvalue()).decode().rstrip()
    lines = [f"Recorded on {text.machines(log)}", *map(text.printable, log.notes)]
    for op in log.ops[:_DESCRIBED]:
        lines += text.block(op.title, text.identify(op)).splitlines()
    description = "\n".join(f"# {line}" for line in lines)
    return _TEMPLATE.format(description=description, payload=payload)
