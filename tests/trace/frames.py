"""Trace files with other contents and valid checksums, as a buggy writer might leave them."""

import io
import json
from unittest import mock

from lapilli.trace.format import writer
from lapilli.trace.format.container import Container, Ending

_ROOM = 200  # frames are named by their position, so an edit must keep a frame's size
JSON_KINDS = (b"MACH", b"LOWR", b"CALL", b"DONE")


def frames_of(trace):
    """The kind and the payload of each frame, its JSON padded with spaces."""
    file, encode = io.BytesIO(), writer._json
    with mock.patch.object(writer, "_json", lambda document: encode(document) + b" " * _ROOM):
        writer.write(trace.log, file)
    container = Container(file, "frames")
    container.verify()
    return [(frame.kind, frame.read()) for frame in container.frames()]


def assemble(frames):
    file = io.BytesIO()
    container = Container(file, "frames", owned=False)
    for kind, payload in frames:
        container.append(kind, payload)
    container.commit(Ending.FINISHED)
    return file.getvalue()


def replaced(frames, place, payload):
    kind, old = frames[place]
    assert len(payload) <= len(old)
    return assemble([*frames[:place], (kind, payload.ljust(len(old))), *frames[place + 1 :]])


def with_value(frames, place, path, value):
    document = holder = json.loads(frames[place][1])
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return replaced(frames, place, json.dumps(document, separators=(",", ":")).encode())


def edited(trace, kind, path, value):
    """The trace's file, with one value changed in its last frame of a kind."""
    frames = frames_of(trace)
    place = max(place for place, frame in enumerate(frames) if frame[0] == kind)
    return with_value(frames, place, path, value)


def paths(document, above=()):
    """The way to each value inside a JSON document."""
    if isinstance(document, dict | list):
        for key in document if isinstance(document, dict) else range(len(document)):
            yield (*above, key)
            yield from paths(document[key], (*above, key))
