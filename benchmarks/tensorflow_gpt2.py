"""The usual route to the browser, as a peer: GPT-2 written in TensorFlow, then the converter.

    python benchmarks/tensorflow_gpt2.py TRANSFORMERS_FOLDER OUT

browser_decode.py runs this. Like our graph, it has a KV cache and scores the last token only.
"""

import json
import sys
import tempfile
from pathlib import Path

import tensorflow as tf
from safetensors.numpy import load_file
from tensorflowjs.converters import convert_tf_saved_model


class GPT2(tf.Module):
    def __init__(self, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        self.layers, self.heads, self.width = config["n_layer"], config["n_head"], config["n_embd"]
        self.weights = {
            name.removeprefix("transformer."): tf.Variable(value)
            for name, value in load_file(folder / "model.safetensors").items()
        }

    def dense(self, x: tf.Tensor, name: str) -> tf.Tensor:
        return tf.nn.bias_add(x @ self.weights[f"{name}.weight"], self.weights[f"{name}.bias"])

    def norm(self, x: tf.Tensor, name: str) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        scale, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * scale + bias

    def step(
        self, ids: tf.Tensor, positions: tf.Tensor, mask: tf.Tensor, **past: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        size, table, outputs = self.width // self.heads, self.weights["wte.weight"], {}
        x = tf.gather(table, ids[0]) + tf.gather(self.weights["wpe.weight"], positions[0])
        for n in range(self.layers):
            q, k, v = (
                tf.transpose(tf.reshape(part, [1, -1, self.heads, size]), [0, 2, 1, 3])
                for part in tf.split(
                    self.dense(self.norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn"), 3, 1
                )
            )
            k = outputs[f"present_key_{n}"] = tf.concat([past[f"past_key_{n}"], k], 2)
            v = outputs[f"present_value_{n}"] = tf.concat([past[f"past_value_{n}"], v], 2)
            attention = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) * size**-0.5 + mask)
            mixed = tf.reshape(tf.transpose(attention @ v, [0, 2, 1, 3]), [-1, self.width])
            x += self.dense(mixed, f"h.{n}.attn.c_proj")
            inner = self.dense(self.norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            x += self.dense(tf.nn.gelu(inner, approximate=True), f"h.{n}.mlp.c_proj")
        return {"logits": tf.matmul(self.norm(x[-1:], "ln_f"), table, transpose_b=True), **outputs}


def main(source: str, out: str) -> None:
    model = GPT2(Path(source))
    tokens = tf.TensorSpec([1, None], tf.int32)
    cache = tf.TensorSpec([1, model.heads, None, model.width // model.heads])
    past = {f"past_{kind}_{n}": cache for n in range(model.layers) for kind in ("key", "value")}
    signature = tf.function(model.step).get_concrete_function(
        tokens, tokens, tf.TensorSpec([1, 1, None, None]), **past
    )
    with tempfile.TemporaryDirectory() as saved_model:
        tf.saved_model.save(model, saved_model, signatures=signature)
        convert_tf_saved_model(saved_model, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
