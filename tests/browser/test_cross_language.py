"""A task and a tokenizer mean the same in Python and in JavaScript."""

import copy
import json
import random
import sys
import unicodedata
from contextlib import suppress

import msgpack
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from disco_py.export.site import export_model
from disco_py.model.build import build_model
from disco_py.task.bpe import demo_documents
from disco_py.task.resolve import resolve_tokenizer
from disco_py.task.schema import ModelSpec, Task

SCHEMA = Task.model_json_schema()
SMALLEST = {"id": "a", "tokenizer": "builtin:demo", "model": {"preset": "gpt-nano"}}
ODD = [
    *"\ufeff\x00\x1c\x1f\x7f\x85\xa0\xad\u180e\u200b\u200d\u2028\u2029\u3000\ufffd\uffff\U0010ffff",
    *[
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        "\v",
        "\f",
        "'s",
        "'S",
        "'ll",
        "\u2019s",
        "!",
        "...",
    ],
    *[
        "the",
        " the",
        "e\u0301",
        "é",
        "ß",
        "İ",
        "12345",
        "٣٤٥",
        "½",
        "²",
        "Ⅷ",
        "日本語",
        "한",
        "עִבְרִית",
    ],
    *["😀", "👩‍👩‍👧", "🇨🇭", "Ġ", "Ċ", "<|endoftext|>", "<|endoftext", "__proto__", "constructor"],
]


def values(schema):
    """Any JSON value that `schema` allows."""
    if "$ref" in schema:
        return values(SCHEMA["$defs"][schema["$ref"].rpartition("/")[2]])
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return st.one_of(map(values, options))
    if "enum" in schema or "const" in schema:
        return st.sampled_from(schema.get("enum") or [schema["const"]])
    low = schema.get("minimum", schema.get("exclusiveMinimum"))
    high = schema.get("maximum", schema.get("exclusiveMaximum"))
    match schema["type"]:
        case "null":
            return st.none()
        case "boolean":
            return st.booleans()
        case "integer":
            return st.integers(low, high)
        case "number":
            floats = st.floats(low, high, allow_nan=False, allow_infinity=False)
            return floats | floats.map(lambda value: float(int(value))) | floats.map(int)
        case "string" if "pattern" in schema:
            return st.from_regex(schema["pattern"], fullmatch=True)
        case "string":
            # @msgpack/msgpack treats short and long strings with different code.
            parts = st.tuples(st.sampled_from(ODD), st.text(), st.sampled_from(["", "é" * 150]))
            return parts.map(lambda texts: "".join(texts)[: schema.get("maxLength")])
        case "array":
            return st.lists(values(schema["items"]), max_size=4)
        case "object" if "properties" in schema:
            fields = {name: values(field) for name, field in schema["properties"].items()}
            required = {name: fields.pop(name) for name in schema.get("required", [])}
            return st.fixed_dictionaries(required, optional=fields)
        case "object":
            return st.dictionaries(st.text(), values(schema["additionalProperties"]), max_size=4)
    raise NotImplementedError(schema)


def leaves(document, path=()):
    for key, value in document.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        else:
            yield path, key, value


def valid_part(document):
    """The task with as many of these fields as the rules between fields allow."""
    kept = SMALLEST
    for path, key, value in leaves(document):
        section = trial = copy.deepcopy(kept)
        for name in path:
            section = section.setdefault(name, {})
        section[key] = value
        with suppress(ValidationError):
            Task.model_validate(trial)
            kept = trial
    return Task.model_validate(json.loads(json.dumps(kept)))


def test_any_task_survives_msgpack_and_javascript(page, node_modules):
    page.add_script_tag(path=node_modules / "@msgpack/msgpack/dist.umd/msgpack.min.js")

    @settings(max_examples=200, suppress_health_check=list(HealthCheck))
    @given(values(SCHEMA))
    @example({"description": "\ufeff\ufeff" + "long " * 100, "model": {"dropout": 0.0}})
    def survives(document):
        task = valid_part(document)
        packed = page.evaluate(
            """(hex) => MessagePack.encode(MessagePack.decode(Uint8Array.from(
                hex.match(/../g), (byte) => parseInt(byte, 16)))).join()""",
            msgpack.packb(task.model_dump(mode="json")).hex(),
        )
        returned = Task.model_validate(msgpack.unpackb(bytes(map(int, packed.split(",")))))
        assert returned == task

    survives()


def awkward_texts():
    rng = random.Random(0)
    characters = map(chr, range(sys.maxunicode))
    assigned = [c for c in characters if unicodedata.category(c) not in ("Cn", "Co", "Cs")]
    basic = [c for c in assigned if c < "\u3100"]
    texts = ["", "a" * 5000, " " * 3000, "word " * 200_000, *demo_documents()[:10]]
    texts += [first + second for first in ODD for second in ODD]
    for _ in range(3000):
        pools = rng.choices([ODD, basic, assigned], [6, 2, 1], k=rng.randint(1, 12))
        texts.append("".join(map(rng.choice, pools)))
    return texts


@pytest.mark.parametrize(
    "reference", ["builtin:demo", "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_both_languages_give_the_same_ids_and_text(reference, open_model, tmp_path):
    tokenizer = resolve_tokenizer(reference)
    model = build_model(ModelSpec(preset="gpt-nano"), tokenizer)
    page = open_model(export_model(model, tmp_path / "site"))

    def in_javascript(method, inputs):
        script = "([f, all]) => JSON.stringify(JSON.parse(all).map((x) => model.tokenizer[f](x)))"
        return json.loads(page.evaluate(script, [method, json.dumps(inputs)]))

    texts = awkward_texts()
    encoded = zip(texts, in_javascript("encode", texts), strict=True)
    assert [text[:80] for text, ids in encoded if ids != tokenizer.encode(text)][:10] == []

    rng = random.Random(0)
    limits = [300, tokenizer.vocab_size] * 1000  # the first tokens are single bytes
    rows = [rng.choices(range(limit), k=rng.randint(0, 6)) for limit in limits]
    rows += [tokenizer.encode(text) for text in ODD]
    decoded = zip(rows, in_javascript("decode", rows), strict=True)
    assert [ids for ids, text in decoded if text != tokenizer.decode(ids)][:10] == []
