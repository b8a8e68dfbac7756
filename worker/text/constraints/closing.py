"""Closing a schema's objects to the keys that they do not name.

To the standard, an object is open unless it says otherwise. But whoever lists its properties means
those. Given the choice, a model invents keys until it is cut off, or repeats one in escapes.
"""

from collections.abc import Iterator

from tokenspool.schemas.json_schema import Schema, subschemas
from tokenspool.worker.text.json_schemas import definition

# With one of these, an object has said which other keys it takes, or that it needs some.
_ABOUT_OTHER_KEYS = {
    *("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames"),
    *("minProperties", "dependencies", "dependentRequired", "dependentSchemas", "then", "else"),
}
_ALTERNATIVES = ("anyOf", "oneOf")


def closed(root: Schema) -> Schema:
    """Changes `root`. Where schemas are combined, each may name only some of an object's keys, so
    those stay open."""
    schemas = [each for _, each in subschemas(root)]
    combined: set[int] = set()
    for each in filter(_combines, schemas):
        _mark(each, root, combined)
    for each in schemas:
        if id(each) not in combined and _names_all_its_keys(each):
            each["additionalProperties"] = False
    return root


def _names_all_its_keys(schema: Schema) -> bool:
    match {"required": [], **schema}:
        case {"properties": dict(names), "required": list(required)} if names:
            needs_others = any(not isinstance(key, str) or key not in names for key in required)
            return not (needs_others or _ABOUT_OTHER_KEYS & schema.keys())
    return False


def _combines(schema: Schema) -> bool:
    """Whether several schemas describe the same value."""
    all_of = schema.get("allOf")
    count = len(all_of) if isinstance(all_of, list) else 0
    count += sum(keyword in schema for keyword in ("$ref", *_ALTERNATIVES))
    own = {"properties", "required", "items", *_ABOUT_OTHER_KEYS} & schema.keys()
    return count + bool(own) > 1


def _mark(schema: Schema, root: Schema, combined: set[int]) -> None:
    """Its parts, and the properties that more than one of them describes."""
    parts = [*_parts(schema, root, set())]
    combined.update(id(each) for each in parts if each is not schema or "properties" in each)
    by_key: dict[str | None, list[Schema]] = {}
    for part in parts:
        names = part.get("properties")
        inner = {**(names if isinstance(names, dict) else {}), None: part.get("items")}
        for key, each in inner.items():
            if isinstance(each, dict):
                by_key.setdefault(key, []).append(each)
    for same in by_key.values():
        if len(same) > 1 and not combined.issuperset(map(id, same)):
            _mark({"allOf": same}, root, combined)


def _parts(schema: object, root: Schema, seen: set[int]) -> Iterator[Schema]:
    if not isinstance(schema, dict) or id(schema) in seen:
        return
    seen.add(id(schema))
    yield schema
    if reference := schema.get("$ref"):
        target = root if reference == "#" else definition(root, reference)
        yield from _parts(target or None, root, seen)
    for keyword in ("allOf", *_ALTERNATIVES):
        for each in members if isinstance(members := schema.get(keyword), list) else ():
            yield from _parts(each, root, seen)
