"""The files of `lapilli embed`: texts in, as people save them, and vectors out, both streamed."""
