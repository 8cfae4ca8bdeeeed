import json
import subprocess
import sys
from pathlib import Path

from disco_py.task.bpe import demo_documents

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = ["tokenizer=builtin:demo", "model.context_length=32", "training.steps_per_round=3"]


def run(script, *arguments, settings):
    command = [sys.executable, EXAMPLES / script, *arguments]
    command += [word for setting in settings for word in ("--set", setting)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_wikitext_example_trains_evaluates_exports_and_prompts(tmp_path):
    (text := tmp_path / "text.txt").write_text("\n".join(demo_documents())[:30_000], "utf-8")
    arguments = ["--data", text, "--eval-data", text, "--rounds", "3", "--out", tmp_path]
    printed = run("wikitext.py", *arguments, settings=SMALL)
    assert printed.count("held-out perplexity") == 3
    assert float(printed.split("Test perplexity: ")[1].split()[0]) < 1000
    assert (tmp_path / "wikitext/web-float32/model.json").exists()


def test_the_finetune_example_maps_columns_and_saves_an_adapter(pretrained, tmp_path):
    rows = [{"question": f"What follows {n}?", "answer": str(n + 1)} for n in range(60)]
    (data := tmp_path / "rows.json").write_text(json.dumps(rows))
    settings = [*SMALL, "federation.rounds=2", f"model.pretrained={pretrained('gpt2')}"]
    arguments = ["--data", data, "--columns", "question", "answer", "--out", tmp_path]
    assert "disco preview" in run("finetune.py", *arguments, settings=settings)
    assert (tmp_path / "instruct/adapter/adapter_model.safetensors").exists()
