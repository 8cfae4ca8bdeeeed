import re
import shutil
import signal
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from disco_py.export.site import export_model
from disco_py.model.build import build_model
from disco_py.model.generate import generate
from disco_py.task.schema import ModelSpec

from .checks import claim


def set_sampling(page, settings):
    page.get_by_text("Sampling").click()
    for label, value in settings.items():
        page.get_by_label(label).fill(str(value))


def write(page, prompt):
    page.get_by_role("textbox", name="Prompt").fill(prompt)
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("Reached|ended"))
    return page.locator("#output").text_content()


def test_the_page_writes_pythons_text_from_a_sub_path(
    page, host, site, lively_model, accessibility_faults
):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(host(site))
    set_sampling(page, {"Temperature": 0, "New tokens": 40})
    prompt = "<b>bold</b>" + "x" * 100
    assert write(page, prompt) == generate(lively_model, prompt, max_new_tokens=40, temperature=0)
    expect(page.locator("#speed")).to_have_text(re.compile(r"40 tokens · [\d.]+ tokens/s"))
    expect(page.get_by_role("status")).to_contain_text("only the last 24 tokens")
    expect(page.get_by_role("heading", level=1)).to_have_text("<img src=x> & Co")
    assert page.locator("b, img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert accessibility_faults(page) == []


def test_the_keyboard_and_the_button_stop_a_text_that_is_streaming(page, host, site):
    page.goto(host(site))
    set_sampling(page, {"Temperature": 0, "New tokens": 100_000})
    start, stop = (page.get_by_role("button", name=name) for name in ("Generate", "Stop"))
    expect(start).to_be_enabled()
    start.focus()
    for begin, end in (("Control+Enter", "Escape"), ("Enter", "Enter")):
        page.keyboard.press(begin)
        expect(stop).to_be_focused()
        expect(page.locator("#output")).not_to_be_empty()
        page.keyboard.press(end)
        expect(page.get_by_role("status")).to_have_text("Stopped.")
        expect(start).to_be_focused()


def test_the_seed_field_repeats_a_sample(page, host, site):
    page.goto(host(site))
    set_sampling(page, {"Seed": 7})
    first = write(page, "The")
    assert write(page, "The") == first
    page.get_by_label("Seed").fill("")
    assert write(page, "The") != first


def test_the_token_goes_with_model_files_only_and_progress_shows(page, host, site):
    seen, held = {}, []

    def note(route):
        name = route.request.url.rpartition("/")[2]
        seen[name] = route.request.headers.get("authorization")
        return held.append(route) if name.endswith(".bin") else route.continue_()

    page.context.route("**/*", note)
    page.goto(host(site) + "#task=a&token=s3cret")
    expect(page.get_by_role("progressbar", name="Loading the model: 0 kB of")).to_be_visible()
    while not held:
        page.wait_for_timeout(10)
    held[0].continue_()
    expect(page.get_by_role("button", name="Generate")).to_be_enabled()
    private = {name for name, header in seen.items() if header == "Bearer s3cret"}
    assert private == {file.name for file in site.iterdir() if file.suffix in (".json", ".bin")}


def test_opened_as_a_file_the_page_says_how_to_serve_it(page, site, accessibility_faults):
    page.goto((site / "index.html").as_uri())
    expect(page.get_by_role("alert")).to_contain_text("disco preview")
    assert accessibility_faults(page) == []


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*.bin", lambda file: file.unlink(), "HTTP 404"),
        ("*.bin", lambda file: file.write_bytes(b"1234"), "is damaged"),
        ("tokenizer.json", lambda file: file.write_text("<html>"), "tokenizer.json is not JSON"),
        ("model.json", lambda file: claim(file, version=2), "format version 2"),
        ("model.json", lambda file: claim(file, parameters=10**9), "1000 million parameters"),
        ("disco.js", lambda file: file.unlink(), "Could not load worker.js or disco.js"),
        ("*.wasm", lambda file: file.unlink(), "WebAssembly did not start"),
    ],
)
def test_a_damaged_export_says_what_is_wrong(pattern, damage, message, page, host, site, tmp_path):
    copy = shutil.copytree(site, tmp_path / "site")
    for file in copy.glob(pattern):
        damage(file)
    page.goto(host(copy))
    expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.get_by_role("button", name="Generate")).to_be_disabled()


def test_under_preview_a_large_model_runs_on_threads(page, tokenizer, scramble, tmp_path):
    model = scramble(build_model(ModelSpec(preset="gpt-mini", context_length=32), tokenizer))
    site = export_model(model, tmp_path / "site", dtype="float32")
    claim(site / "model.json", parameters=10**8)
    command = [sys.executable, "-m", "disco_py", "preview", site, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            page.goto(re.search(r"http://\S+", server.stderr.readline())[0])
            set_sampling(page, {"Temperature": 0, "New tokens": 8})
            prompt = "One two three four five"
            assert write(page, prompt) == generate(model, prompt, max_new_tokens=8, temperature=0)
            threads = min(4, page.evaluate("navigator.hardwareConcurrency"))
            expect(page.locator("#about")).to_contain_text(f"WebAssembly, {threads} threads")
        finally:
            server.send_signal(signal.SIGINT)
