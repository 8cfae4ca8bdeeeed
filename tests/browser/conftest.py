import asyncio
import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from transformers import AutoModelForCausalLM

from disco_py.export.site import export_model
from disco_py.model.build import build_model
from disco_py.model.store import Model
from disco_py.task.schema import ModelSpec

from .checks import ARCHITECTURES

expect.set_options(timeout=30_000)


@pytest.fixture(scope="session")
def launch(playwright_loop):
    playwright, loop = playwright_loop
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    chromium = chromium or playwright.chromium.executable_path
    assert shutil.which(chromium), "Run `make browser`, or set CHROMIUM to Chromium's path."

    def start(*flags):
        with running(loop):
            return playwright.chromium.launch(executable_path=chromium, args=flags)

    return start


@pytest.fixture(scope="session")
def browser(launch):
    return launch()


@pytest.fixture(scope="session")
def playwright_loop():
    with sync_playwright() as playwright:
        loop = asyncio.get_running_loop()
        asyncio._set_running_loop(None)
        yield playwright, loop
        asyncio._set_running_loop(loop)


@contextmanager
def running(loop):
    """Playwright needs its loop marked as running, which breaks `asyncio.run` in other tests."""
    asyncio._set_running_loop(loop)
    try:
        yield
    finally:
        asyncio._set_running_loop(None)


@pytest.fixture(autouse=True)
def playwright_runs(playwright_loop):
    with running(playwright_loop[1]):
        yield


@pytest.fixture
def page(browser):
    """A fresh page, in which no script may throw and no request may go to another host."""
    context = browser.new_context()
    page = context.new_page()
    errors, requests = [], []
    page.on("pageerror", lambda error: errors.append(error))
    context.on("request", lambda request: requests.append(request.url))
    yield page
    context.close()
    assert not errors
    assert all(url.startswith(("http://127.0.0.1:", "blob:", "file:")) for url in requests)


@pytest.fixture(scope="session")
def node_modules():
    return Path(__file__).parents[2] / "web_export/node_modules"


@pytest.fixture(scope="session")
def accessibility_faults(node_modules):
    """What axe finds on a page, in its light and dark looks."""

    def find(page):
        page.evaluate((node_modules / "axe-core/axe.min.js").read_text())
        faults = []
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            faults += page.evaluate("axe.run().then((result) => result.violations)")
        return [(fault["id"], fault["nodes"][0]["html"]) for fault in faults]

    return find


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    """The URL of a temporary folder on what `python -m http.server` runs: no special headers."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    root = tmp_path_factory.getbasetemp()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield lambda folder: f"http://127.0.0.1:{server.server_port}/{folder.relative_to(root)}/"
        server.shutdown()


@pytest.fixture(scope="session")
def scramble():
    """Gives a model weights under which every parameter, token and position affects the text."""

    @torch.no_grad()
    def apply(model):
        generator = torch.Generator().manual_seed(0)
        for weight in model.module.parameters():
            weight += 0.2 * torch.randn(weight.shape, generator=generator)
        return model

    return apply


@pytest.fixture(scope="session")
def lively_model(tokenizer, scramble):
    return scramble(build_model(ModelSpec(preset="gpt-nano", context_length=24), tokenizer))


@pytest.fixture(scope="session")
def site(lively_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "a folder" / "site"
    return export_model(lively_model, folder, dtype="float32", title="<img src=x> & Co")


@pytest.fixture(scope="session")
def llama(tokenizer, scramble):
    torch.manual_seed(0)
    module = AutoModelForCausalLM.from_config(ARCHITECTURES["llama, shared keys"])
    return scramble(Model(module.eval(), tokenizer))


@pytest.fixture(scope="session")
def llama_site(llama, tmp_path_factory):
    return export_model(llama, tmp_path_factory.mktemp("llama") / "site", dtype="float32")


@pytest.fixture
def open_model(page, host):
    """Loads an export into the page, as the globals `disco` and `model`."""

    def open_(folder, **options):
        page.goto(host(folder.parent))
        page.evaluate(
            """async ([url, options]) => {
                globalThis.disco = await import(url + "disco.js");
                globalThis.model = await disco.load(url, options);
            }""",
            [host(folder), options],
        )
        return page

    return open_
