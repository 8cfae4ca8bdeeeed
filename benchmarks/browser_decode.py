"""Decoding and prefill in Chromium: disco.js beside onnxruntime-web, both float32 on wasm.

    npm install --prefix PEER onnxruntime-web && pip install onnx onnxscript
    python benchmarks/browser_decode.py gpt-nano --peer PEER

Both run the same traced step in the same browser, in alternating turns; the figures are medians.
"""

import argparse
import json
import os
import shutil
import statistics
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from playwright.sync_api import sync_playwright

from disco_py.export.site import export_model
from disco_py.export.trace import trace_program
from disco_py.model.store import Model, build_model, load_model
from disco_py.task.resolve import resolve_tokenizer
from disco_py.task.schema import PRESETS, ModelSpec

# Each engine defines run(ids, count), which resolves to the time of each new token and its id.
DISCO = """async ({threads}) => {
  const model = await (await import("./disco/disco.js")).load("disco", {threads});
  globalThis.run = async (ids, count) => {
    const prompt = model.tokenizer.decode(ids), times = [], tokens = [], start = performance.now();
    const onToken = (id) => { times.push(performance.now() - start); tokens.push(id); };
    await model.generate(prompt, {maxNewTokens: count, temperature: 0, onToken});
    return {times, tokens};
  };
}"""
PEER = """async ({threads}) => {
  const ort = await import("./ort/ort.wasm.min.mjs");
  ort.env.wasm.numThreads = threads;
  const session = await ort.InferenceSession.create("peer.onnx", {graphOptimizationLevel: "all"});
  const integers = (list) => new ort.Tensor("int64", list.map(BigInt), [1, list.length]);
  globalThis.run = async (ids, count) => {
    const times = [], tokens = [], start = performance.now();
    let past = session.inputMetadata.slice(3).map(
      ({shape}) => new ort.Tensor("float32", [], [1, shape[1], 0, shape[3]]));
    for (let seen = 0; tokens.length < count; ) {
      const total = seen + ids.length, mask = new Float32Array(ids.length * total);
      ids.forEach((_, row) => mask.fill(-1e30, row * total + seen + row + 1, (row + 1) * total));
      const inputs = [integers(ids), integers(ids.map((_, index) => seen + index)),
        new ort.Tensor("float32", mask, [1, 1, ids.length, total]), ...past];
      const outputs = await session.run(
        Object.fromEntries(session.inputNames.map((name, index) => [name, inputs[index]])));
      const [logits, ...present] = session.outputNames.map((name) => outputs[name]);
      const scores = logits.data;
      let best = 0;
      for (let id = 1; id < scores.length; id++) if (scores[id] > scores[best]) best = id;
      [past, seen, ids] = [present, total, [best]];
      times.push(performance.now() - start);
      tokens.push(best);
    }
    return {times, tokens};
  };
}"""


class IsolatedHandler(SimpleHTTPRequestHandler):
    def end_headers(self) -> None:
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *args: object) -> None:
        pass


def prepare(model: Model, folder: Path, peer: Path) -> None:
    export_model(model, folder / "disco", dtype="float32")
    if not (folder / "peer.onnx").exists():
        onnx = torch.onnx.export(trace_program(model.module), verbose=False)
        onnx.save(folder / "peer.onnx", external_data=False)
        (folder / "ort").symlink_to(peer.resolve() / "node_modules/onnxruntime-web/dist")


def measure(folder: Path, prompt: list[int], args: argparse.Namespace) -> dict[str, object]:
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(IsolatedHandler, directory=folder))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
        browser = playwright.chromium.launch(executable_path=chromium)
        pages = {}
        for name, script in {"disco": DISCO, "onnxruntime": PEER}.items():
            pages[name] = page = browser.new_page()
            page.goto(f"http://127.0.0.1:{server.server_port}/")
            page.evaluate(script, {"threads": args.threads})
        runs = {name: [] for name in pages}
        for _ in range(args.repeats + 1):
            for name, page in pages.items():
                runs[name].append(page.evaluate("(a) => run(...a)", [prompt, args.new_tokens]))
    result = {"same_tokens": runs["disco"][0]["tokens"] == runs["onnxruntime"][0]["tokens"]}
    for figure, of in {
        "prefill_ms": lambda times: times[0],
        "ms_per_token": lambda times: (times[-1] - times[0]) / (len(times) - 1),
    }.items():
        ours, peer = (statistics.median(of(run["times"]) for run in runs[n][1:]) for n in runs)
        row = {"disco": ours, "onnxruntime": peer, "speedup": peer / ours}
        result[figure] = {name: round(value, 2) for name, value in row.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a preset, a Transformers folder or a Hub name")
    parser.add_argument("--peer", type=Path, required=True, help="where onnxruntime-web is")
    parser.add_argument("--keep", type=Path, help="reuse this model's ONNX file from this folder")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    if args.model in PRESETS:
        context = max(128, args.prompt_tokens + args.new_tokens)
        spec = ModelSpec(preset=args.model, context_length=context)
        model = build_model(spec, resolve_tokenizer("openai-community/gpt2"))
    else:
        model = load_model(args.model)
    text = "The river rises in the hills and flows north to the sea, " * args.prompt_tokens
    prompt = model.tokenizer.encode(text)[: args.prompt_tokens]
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        prepare(model, folder, args.peer)
        print(json.dumps(measure(folder, prompt, args)))


if __name__ == "__main__":
    main()
