"""Schemas that would crash llguidance, or keep it busy."""


def chain(length, link=lambda reference: reference):
    definitions = {f"d{i}": link({"$ref": f"#/$defs/d{i + 1}"}) for i in range(length)}
    return {"$defs": definitions | {f"d{length}": {"type": "boolean"}}, "$ref": "#/$defs/d0"}


def nested(depth, innermost=None):
    schema = innermost or {"type": "boolean"}
    for _ in range(depth):
        schema = {"items": schema}
    return schema


def slow():
    return {"type": "string", "allOf": [{"pattern": str(i)} for i in range(10000)]}
