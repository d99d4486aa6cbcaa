"""Twenty JSON schemas of the kinds that applications send."""


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


WORD, DIGIT = {"type": "string", "maxLength": 8}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "object"},
    {"type": "boolean"},
    {"enum": ["账单", "物流", 'say "hi"', None, 3]},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 1000, "multipleOf": 5},
    {"type": "number", "minimum": 0.5, "maximum": 2.25},
    {"type": "string", "minLength": 3, "maxLength": 6},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    record(day={"type": "string", "format": "date"}, address={"type": "string", "format": "ipv4"}),
    record(id={"type": "string", "format": "uuid"}),
    record(name=WORD, age=DIGIT),
    record(姓名=WORD, 类别={"enum": ["甲", "乙"]}),
    record(owner=record(name=WORD, pets={"type": "array", "items": WORD, "maxItems": 2})),
    record(a=DIGIT, b=WORD, c={"type": "null"}) | {"required": ["b"]},
    record(note={"type": ["string", "null"], "maxLength": 5}),
    {"type": "array", "items": DIGIT, "minItems": 2, "maxItems": 4},
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "boolean"}], "minItems": 3, "items": False},
    {"anyOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, bark=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$defs": {"node": record(value=DIGIT, next={"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]})}}
    | {"$ref": "#/$defs/node"},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
]
