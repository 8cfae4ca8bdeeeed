"""A tab makes the examples and the batches that Python makes of the same files, or declines."""

import gzip
import json
import random
import re
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from disco_py.data import ReadOptions, open_data
from disco_py.errors import DiscoError
from disco_py.task.bpe import demo_documents
from disco_py.task.resolve import resolve_tokenizer
from disco_py.task.tokenizer import Tokenizer

from .twins import TabError, task_with, use_tokenizer

CASES = Path(__file__).parents[2] / "data/cases"
EOS = "<|endoftext|>"
PROSE = "\n\n".join(demo_documents())
PIECES = [*'ab é日🙂\n\t"1.,;\x1c\x85\xa0\ufeff\u2028', " the", "ing", "'s", "  ", "\r\n", EOS]
IDS = [5, 6, 7, 8, 9]
ANSWER = {"role": "assistant", "content": "a"}


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def compare(twin, tokenizer, tmp_path):
    """Asserts that both sides give the same examples, or refuse at the same place."""
    loaded = []

    def compare_(files, using=tokenizer, columns=None, context=32, training=None, **spec):
        model = {"preset": "gpt-nano", "context_length": context}
        task = task_with(model=model, data=spec, training=training or {})
        files = {n: c.encode() if isinstance(c, str) else c for n, c in files.items()}
        for name, content in files.items():
            (tmp_path / name).write_bytes(content)
        if loaded != [using]:
            use_tokenizer(twin, using)
            loaded[:] = [using]
        paths, options = [tmp_path / name for name in files], ReadOptions(columns or {})
        try:
            corpus = open_data(paths, task.data, using, context, options)
        except DiscoError as ours:
            with pytest.raises(TabError) as theirs:
                twin("read", task, files, columns or {})
            assert theirs.value.kind in ("DataError", "ColumnsError"), files
            place = re.match(r"[^ ,:]+(, line \d+)?", str(ours).removeprefix(f"{tmp_path}/"))[0]
            assert str(theirs.value).startswith(place), (files, ours)
            return None
        read = twin("read", task, files, columns or {})
        tokens = np.stack([read["ids"], read["labels"]], 1)
        examples = [tokens[a:b].tolist() for a, b in pairwise([*read["rows"], len(tokens)])]
        assert examples == [np.concatenate([*e]).tolist() for e in corpus.examples()], files
        assert read["counts"] | {"formats": corpus.counts.formats} == asdict(corpus.counts), files
        return task, corpus

    return compare_


def test_every_case_of_the_python_pipeline(compare):
    gpt2 = resolve_tokenizer("openai-community/gpt2")
    for case in json.loads((CASES / "expected.json").read_text()):
        result = compare({case["file"]: (CASES / case["file"]).read_bytes()}, gpt2, context=128)
        assert (result is None) == ("error" in case)


@pytest.mark.parametrize("name", ["builtin:demo", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_awkward_text_gives_the_same_ids_and_masks(compare, name):
    rng, tokenizer = random.Random(0), resolve_tokenizer(name)
    pieces = [piece for piece in PIECES if piece != "\x1c" or name == "builtin:demo"]

    def text(most=12):
        return "".join(rng.choices([*pieces, "12345 ٣٤٥ ½"], k=rng.randrange(most)))

    formats = [("input", "output"), ("prompt", "completion"), ("instruction", "input", "output")]
    rows = [{role: text() for role in rng.choice([*formats, ("text",)])} for _ in range(600)]
    files = {"a.jsonl": lines(*rows), "b.txt": PROSE[:30_000] + text(9000), "c.md": "x" * 9000}
    assert compare(files, tokenizer)


@pytest.mark.parametrize(
    "template",
    [
        None,
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'user' -%}\r\n Q: "
        "{{ m.content }}\n{% else %} {{ m['content'] + ' ' + eos_token }}\n"
        "{%- endif %}\n{% endfor %}\n",
    ],
)
def test_chats_give_the_same_ids_and_masks(compare, template):
    rng = random.Random(0)

    def turn():
        text = "".join(rng.choices([*"ab é🙂\n", " the", "<|im_end|>"], k=rng.randrange(6)))
        role, content = rng.choice([("role", "content"), ("From", "value")])
        said = rng.choice([text, text, [{"type": "text", "text": text}, "x"], 1.5, None])
        speaker = rng.choice(["system", "user", "Human", "assistant", "gpt ", "assistant"])
        return {role: speaker, content: said, "weight": rng.choice([None, 1, 1, 0])}

    chats = [[turn() for _ in range(rng.randrange(5))] for _ in range(200)]
    rows = [{"messages": chat} for chat in chats[:150]] + [{"conversations": json.dumps(chats[9])}]
    rows += [{"prompt": chat[:2], "completion": chat[2:]} for chat in chats[150:]]
    smol = resolve_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert compare({"a.jsonl": lines(*rows)}, smol, context=48, chat_template=template)
    for bad in ("hello", [{"role": "asistant", "content": "a"}], [{"role": "user"}]):
        assert not compare({"a.jsonl": lines({"messages": bad})}, smol)


def test_tables_that_invite_a_misreading_are_read_alike(compare):
    for table in ["body,kind\r\r\nHello,text\r\r\nBye,a b", ",body,kind\n0,Hello,text\n1,Bye,a b"]:
        assert not compare({"a.csv": table})
    assert compare({"a.csv": 'prompt,completion,"notes, misc"\nThe sky is, blue,\n'})
    assert compare({"a.csv": '\ufeffinput,output\na,b\n\ufeff"input",output\nc,d\n'})
    rows = [{"input": "Why?", "output": answer, "text": "unused"} for answer in ("So", None)]
    assert compare({"a.jsonl": lines(*rows)})


def test_a_tokenizer_that_adds_bos_gets_it_once(compare, tokenizer):
    from tokenizers import Tokenizer as Backend
    from tokenizers.processors import TemplateProcessing

    backend = Backend.from_str(tokenizer.backend.to_str())
    backend.add_special_tokens(["<s>"])
    bos = [("<s>", backend.token_to_id("<s>"))]
    backend.post_processor = TemplateProcessing("<s> $A", special_tokens=bos)
    adding = Tokenizer.assemble(backend.to_str().encode(), {"eos_token": EOS})
    rows = [{"text": "a"}, {"text": "<s>a"}, *({"input": i, "output": "b"} for i in ("", "<s>a"))]
    assert compare({"a.jsonl": lines(*rows)}, adding)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl"])
def test_tables_as_people_save_and_damage_them_read_alike(compare, suffix):
    rng, rows = random.Random(0), [{"input": "Agent: ", "output": "007"}, {"text": 'Say "a"\nb'}]
    numbers = '{"Prompt": 1.50, "completion": 1e3, "x": NaN}\n{"input": true, "output": -0}\n'
    clean = {
        "csv": [
            'input,output\nAgent: ,007\n"Say ""a, b""\nnow",NA\ninput,output\n',
            '\ufeffMy export, March\r\n\r\ninput, output\r\na, "b, c"\r\n,\r\n',
            'sep=;\n;INPUT ;Output;\n1;Agent: ;007;\n2;"a\nb";NA\n',
            'input_ids,labels\n"[5, 6, 7]","[-100, 6, 7.0]"\n"[8, 9]",\n',
        ],
        "tsv": ['id\tinput\toutput\tid\n1\ta\t007\t1\n2\t"a\nb"\tNA\t2\n', "text\nb\nc d\n"],
        "json": [json.dumps(rows), "\ufeff" + json.dumps(rows, indent=1), lines(*rows), numbers],
        "jsonl": [lines(*rows), json.dumps(rows), numbers, '{"text": "raw\ttab", "input": null}'],
    }[suffix]
    for content in clean:
        assert compare({f"a.{suffix}": content})
        assert compare({f"A.{suffix.upper()}.gz": gzip.compress(content.encode())})
    refused = 0
    for _ in range(60):
        content = rng.choice(clean)
        at, insert = rng.randrange(len(content)), rng.choice(["", *'",;\t\n []{}:\\a1'])
        refused += not compare({f"a.{suffix}": content[:at] + insert + content[at + 1 :]})
    assert 10 < refused < 55


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"text,Text\na,b\n"),
        ("a.csv", b"body,kind\nHello,text\nBye,text\n"),
        ("a.csv", b"input,output\n"),
        ("a.csv", b""),
        ("a.csv", "text\ncafé\n".encode("cp1252")),
        ("a.txt", "text".encode("utf-16-le")),
        ("a.json", b"[" * 100_000),
        ("a.jsonl", b'{"text": "a"}\n[1]\n'),
        ("a.jsonl", b'{"text": ["a"]}'),
        ("a.jsonl", b'{"text": "\\ud83d"}'),
        ("a.txt.gz", gzip.compress(b"some text" * 99)[:-12]),
        ("a.txt", b" \n"),
        ("a.pdf", b"%PDF-1.4 plain"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_at_the_same_place(compare, name, content):
    assert not compare({name: content})


def test_pretokenized_rows_are_honoured_and_checked_alike(compare):
    rng, kept = random.Random(0), 0
    choices = {
        "labels": [[-100, -100, 3, -100, 9], [1, 2, 3, 4, 9999], None],
        "attention_mask": [[0, 1, 1, 1, 1], [1, 1, 1, 1, 0], [True] * 5, [1]],
        "completion_mask": ["[0,0,1,1,1]", [1, 1, 1, 1, 2], [0] * 5],
        "position_ids": [[0, 1, 2, 0, 1], [0, 1, 0, 1, 2], [1, 1, 0, 1, 2]],
        "seq_lengths": [[3, 2], [2, 2], [2, 2, 1], [5, 0], [6, -1]],
    }
    for _ in range(90):
        row = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
        row[rng.choice(["input_ids", "inputs"])] = rng.choice([IDS, IDS, IDS, [5, 6, 7, 0, 0]])
        settings = rng.choice([{}, {}, {"context": 4}, {"context": 4, "truncate": True}])
        kept += bool(compare({"a.jsonl": lines({"input_ids": [1, 2]}, row)}, **settings))
    assert 25 < kept < 80


def test_columns_are_mapped_and_simple_templates_are_filled_in_alike(compare):
    file = {"a.jsonl": lines({"Frage": "Wo?", "answer": "Hier", "n": 1.50, "ok": True, "no": None})}
    assert not compare(file)
    assert compare(file, columns={"input": "frage", "output": "answer"})
    assert compare(file, columns={"text": "n"})
    templates = {"prompt": "Q: {{ q }} {{n}}{{ ok }}{{ no }} }\r\nA:\n", "completion": "{{answer}}"}
    assert compare(file, columns={"q": "Frage"}, templates=templates)
    assert not compare(file, templates=templates)


@pytest.mark.parametrize(
    ("name", "content", "spec", "reason"),
    [
        ("a.parquet", "PAR1", {}, "Parquet"),
        ("a.jsonl", lines({"messages": [ANSWER | {"name": "b"}]}), {}, 'message 1 has "name"'),
        *(
            ("a.jsonl", lines({"messages": [ANSWER]}), {"chat_template": template}, "chat template")
            for template in (
                "{% for m in messages %}{{ m.content | trim }}{% endfor %}",
                "{% for m in messages %}{{ m.content.strip() }}{% endfor %}",
                "{% for m in messages %}{{ m.content }}{{ m.content }}{% endfor %}",
                "{% for m in messages %}{{ m }}{% endfor %}",
            )
        ),
        ("a.jsonl", lines({"a": [1]}), {"templates": {"text": "{{ a }}"}}, "a list"),
        *(
            ("a.txt", "a", {"templates": {"text": template}}, "templates do more")
            for template in ("{{ a | trim }}", "{% if a %}b{% endif %}", "{{ row }}", "{{{ a }}")
        ),
    ],
)
def test_what_a_tab_cannot_reproduce_is_declined(twin, tokenizer, name, content, spec, reason):
    use_tokenizer(twin, tokenizer)
    with pytest.raises(TabError, match=reason) as error:
        twin("read", task_with(data=spec), {name: content.encode()})
    assert error.value.kind == "Declined"


def test_a_tokenizer_that_rewrites_text_is_declined(twin, tokenizer):
    vocabulary = json.loads(tokenizer.backend.to_str()) | {"normalizer": {"type": "NFKC"}}
    with pytest.raises(TabError, match="not of GPT-2's kind"):
        twin("useTokenizer", json.dumps(vocabulary), json.dumps({"eos_token": EOS}))


SHORT = lines(*({"input_ids": [n % 999, n // 999, *[7] * (n * 7 % 11)]} for n in range(9000)))


@pytest.mark.parametrize(
    ("files", "spec", "seed"),
    [
        ({"a.txt": PROSE[:9000]}, {}, 0),
        ({"a.txt": "Too little to hold any out."}, {}, 1),
        ({"a.jsonl": lines(*({"text": text} for text in demo_documents()))}, {}, 2**53 - 1),
        ({"a.txt": PROSE[:9000], "b.txt": PROSE[-3000:]}, {"padding_side": "left"}, 3),
        ({"a.jsonl": SHORT}, {"holdout": 0.02}, 4),
        ({"a.jsonl": SHORT}, {"packing": False, "holdout": 0}, 5),
    ],
)
def test_the_held_out_part_and_every_batch_are_pythons_and_a_place_resumes(
    twin, compare, files, spec, seed
):
    task, corpus = compare(files, training={"batch_size": 64, "eval_batches": 2}, **spec)

    def same(theirs, ours):
        assert len(theirs) == len(ours)
        for their, our in zip(theirs, ours, strict=True):
            arrays = {"ids": our.input_ids, "labels": our.labels, "positions": our.position_ids}
            for name, array in arrays.items():  # without packing, a tab pads further
                assert (their[name].reshape(-1, 32)[:, : array.shape[1]] == array).all()

    trained, held = corpus.split(seed)
    held_out, probe, taken = twin("batches", task, seed, 160, None)
    same(held_out, held.sample(64, 2) if held else [])
    same(probe, trained.sample(64, 1))
    batches = trained.batches(64, seed)
    ours = [next(batches) for _ in taken]
    same([batch for batch, _ in taken], ours)
    assert batches.place()["epoch"] == taken[-1][1]["epoch"] > 0
    same([batch for batch, _ in twin("batches", task, seed, 60, taken[99][1])[2]], ours[100:])
