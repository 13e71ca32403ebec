"""Custom ops as a user might write them, sound and faulty."""

import lapilli as lp


def define_mirror(name, between):
    """Each workgroup reverses its 128 elements through shared memory."""
    return lp.define_op(
        name,
        inputs=["x"],
        reference=lambda x: x.reshape(-1, 128)[:, ::-1].reshape(x.shape),
        group_size=128,
        header="shared float tile[128];",
        body=f"""
            tile[LANE] = x_load(i);{between}
            y_store(i, tile[127u - LANE]);
        """,
    )


def define(name, body, header="", **options):
    """An op that is meant to copy its input."""
    return lp.define_op(
        name, inputs=["x"], reference=lambda x: x, header=header, body=body, **options
    )


mirror = define_mirror("mirror", " barrier();")
racing_mirror = define_mirror("racing_mirror", "")
