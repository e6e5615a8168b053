"""A PyTorch loop as an arm: entangle run --config=examples/pytorch.py --workdir=runs/pytorch"""

import torch

import entangle


class TorchMLP:
    def __init__(self, epochs=100):
        self.epochs = epochs

    def fit(self, inputs, labels):
        x = torch.tensor(inputs)
        y = torch.tensor(labels)
        layers = torch.nn.Linear(x.shape[1], 64), torch.nn.Linear(64, int(y.max()) + 1)
        self.network = torch.nn.Sequential(layers[0], torch.nn.ReLU(), layers[1])
        optimizer = torch.optim.Adam(self.network.parameters(), 0.01)
        for _ in range(self.epochs):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.network(x), y).backward()
            optimizer.step()

    def predict_proba(self, inputs):
        # In float64, confident probabilities stay apart, and that is where the leak is.
        return self.network(torch.tensor(inputs)).double().softmax(1).detach().numpy()


def get_config():
    config = entangle.default_config()
    config.arms = {
        "long": entangle.arm(TorchMLP(), role="baseline"),
        "short": entangle.arm(TorchMLP(), epochs=10, role="candidate"),
    }
    return config
