"""Flower's side, in its own environment: FedAvg over `start_server`, its fastest transport."""

import json
import socket
import sys
from pathlib import Path

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

from .synthetic import noise, perturb, report, shapes


def server(participants, rounds, model=None, folder=None):
    """From zeros in the shapes of `model`; or from start.npz in `folder`, saving rounds there."""
    if model:
        start = [np.zeros(shape, np.float32) for shape in shapes(model)]
    else:
        start = list(np.load(Path(folder, "start.npz")).values())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    kept = []

    class Timed(FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            if server_round == 1:
                report("listening", port=port)
                client_manager.wait_for(participants)
                report("began")
            return super().configure_fit(server_round, parameters, client_manager)

        def aggregate_fit(self, server_round, results, failures):
            assert len(results) == participants, failures
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            report("round")
            if folder:
                kept.append(parameters)
            return parameters, metrics

    strategy = Timed(
        fraction_evaluate=0.0,
        min_fit_clients=participants,
        min_available_clients=participants,
        initial_parameters=ndarrays_to_parameters(start),
    )
    del start
    start_server(server_address=f"127.0.0.1:{port}", config=ServerConfig(rounds), strategy=strategy)
    for number, parameters in enumerate(kept, 1):
        vector = np.concatenate([array.ravel() for array in parameters_to_ndarrays(parameters)])
        np.save(Path(folder, f"{number}.npy"), vector)
    report("done")
    sys.stdin.read()


def trainer(port, folder, index, steps, learning_rate):
    """A stock Transformers loop in float32. AdamW's state is kept from round to round."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder)).train()
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    data = dict(np.load(Path(folder, f"batches-{index}.npz")))
    batches = (
        {name: torch.from_numpy(arrays[number]) for name, arrays in data.items()}
        for number in range(len(data["labels"]))
    )

    def fit(weights):
        with torch.no_grad():
            for parameter, array in zip(model.parameters(), weights, strict=True):
                parameter.copy_(torch.from_numpy(array))
        for _ in range(steps):
            model(**next(batches), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        return [parameter.detach().numpy() for parameter in model.parameters()]

    _take_part(port, fit)


def idler(port, index):
    update = noise(index, sys.maxsize)
    _take_part(port, lambda weights: [perturb(a, update, a.reshape(-1)) for a in weights])


def _take_part(port, fit):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return fit(parameters), 1, {}

    start_client(server_address=f"127.0.0.1:{port}", client=Client().to_client(), insecure=True)


if __name__ == "__main__":
    {"server": server, "trainer": trainer, "idler": idler}[sys.argv[1]](**json.loads(sys.argv[2]))
