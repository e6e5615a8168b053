"""The PyTorch baselines. Each trains some of a workload's models, and returns their accuracies."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from workloads import WEIGHT_DECAY, Workload

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True
Batch = tuple[torch.Tensor, torch.Tensor]


def data_loader(work: Workload, models: Iterable[int]) -> list[float]:
    """The loop that today's audit tools use."""
    return [_accuracy(work, model) for model in one_by_one(work, models)]


def one_by_one(work: Workload, models: Iterable[int]) -> Iterator[nn.Module]:
    inputs, labels = _tensors(work, "cpu")
    for index in models:
        model, rows = _model(work), work.members(index)
        members = TensorDataset(inputs[rows].contiguous(), labels[rows])
        loader = DataLoader(members, work.batch_size, shuffle=True, drop_last=True)
        _fit(
            work, model, _optimizer(work, model.parameters(), fused=False), lambda each=loader: each
        )
        yield model


def indexed(work: Workload, models: Iterable[int]) -> list[float]:
    """Tensors on the device, channels-last, and a fused optimizer."""
    accuracies, (inputs, labels) = [], _tensors(work, DEVICE)
    for index in models:
        model = _model(work).to(memory_format=torch.channels_last)

        def batches(index: int = index) -> Iterable[Batch]:
            return ((inputs[rows], labels[rows]) for rows in _epoch(work, index))

        _fit(work, model, _optimizer(work, model.parameters()), batches)
        accuracies.append(_accuracy(work, model))
    return accuracies


def ensemble(work: Workload, models: Iterable[int]) -> list[float]:
    """All models at once, under `torch.func.vmap`."""
    modules, (inputs, labels) = [_model(work) for _ in models], _tensors(work, DEVICE)
    params, _ = torch.func.stack_module_state(modules)
    together = torch.func.vmap(lambda p, x: torch.func.functional_call(modules[0], p, x))

    def batches() -> Iterable[Batch]:
        steps = torch.stack([_epoch(work, index) for index in models], dim=1)
        return ((inputs[rows], labels[rows]) for rows in steps)

    def loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return len(modules) * functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    _fit(work, lambda x: together(params, x), _optimizer(work, params.values()), batches, loss)
    for index, module in enumerate(modules):
        module.load_state_dict({name: stacked[index] for name, stacked in params.items()})
    return [_accuracy(work, module) for module in modules]


def opacus_hooks(work: Workload, models: Iterable[int], mode: str = "hooks") -> list[float]:
    """Opacus as it comes, with Poisson sampling by indexing in place of its slower loader."""
    import opacus

    warnings.simplefilter("ignore")
    accuracies, (inputs, labels) = [], _tensors(work, DEVICE)
    for index in models:
        model, members = _model(work), torch.as_tensor(work.members(index), device=DEVICE)
        private, optimizer, *criterion, _ = opacus.PrivacyEngine().make_private(
            module=model,
            optimizer=_optimizer(work, model.parameters()),
            criterion=nn.CrossEntropyLoss(),
            data_loader=DataLoader(TensorDataset(members), work.batch_size),
            noise_multiplier=work.noise,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )

        def batches(members: torch.Tensor = members) -> Iterable[Batch]:
            for _ in range(len(members) // work.batch_size):
                rows = members[torch.rand(len(members)) < work.batch_size / len(members)]
                yield inputs[rows], labels[rows]

        _fit(work, private, optimizer, batches, *criterion)
        accuracies.append(_accuracy(work, model))
    return accuracies


def opacus_ghost(work: Workload, models: Iterable[int]) -> list[float]:
    """Opacus with ghost clipping, its fastest mode."""
    return opacus_hooks(work, models, "ghost")


def _fit(
    work: Workload,
    forward: Callable,
    optimizer: torch.optim.Optimizer,
    batches: Callable[[], Iterable[Batch]],
    loss: Callable = functional.cross_entropy,
) -> None:
    step, total = 0, work.epochs * (work.pool // 2 // work.batch_size)
    mixed = work.dtype == "bfloat16"
    for _ in range(work.epochs):
        for inputs, labels in batches():
            optimizer.param_groups[0]["lr"] = (
                work.learning_rate * (1 + math.cos(math.pi * step / total)) / 2
            )
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
                value = loss(forward(inputs.to(DEVICE)), labels.to(DEVICE))
            value.backward()
            optimizer.step()
            step += 1


def _optimizer(
    work: Workload, params: Iterable[torch.Tensor], fused: bool = True
) -> torch.optim.Optimizer:
    if work.optimizer == "muon":
        return _Muon(params, {"lr": work.learning_rate, "momentum": work.momentum})
    return torch.optim.SGD(
        params, work.learning_rate, work.momentum, weight_decay=WEIGHT_DECAY, fused=fused
    )


class _Muon(torch.optim.Optimizer):
    """Entangle's Muon. PyTorch's own takes no filter banks."""

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for weights in group["params"]:
            trace = self.state[weights].setdefault("trace", torch.zeros_like(weights))
            trace.mul_(group["momentum"]).add_(weights.grad)
            step = weights.grad.add(trace, alpha=group["momentum"])
            if step.ndim > 1:
                step = _orthogonalized(step.reshape(len(step), -1)).reshape(step.shape)
                weights.mul_(1 - group["lr"] * WEIGHT_DECAY)
            weights.sub_(step, alpha=group["lr"])


def _orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """For a matrix that is wider than it is tall, as all are here."""
    matrix = matrix / (matrix.norm() + 1e-12)
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.775 * gram) @ matrix
    return matrix


def _epoch(work: Workload, index: int) -> torch.Tensor:
    members = torch.as_tensor(work.members(index), device=DEVICE)
    kept = len(members) // work.batch_size * work.batch_size
    return members[torch.randperm(len(members))[:kept]].view(-1, work.batch_size)


def _tensors(work: Workload, device: str, rows: slice = slice(None)) -> Batch:
    inputs = torch.tensor(work.inputs[rows], device=device)
    if inputs.ndim == 4:
        inputs = inputs.permute(0, 3, 1, 2) / 255
    return inputs, torch.tensor(work.labels[rows], device=device).long()


@torch.no_grad()
def logits(work: Workload, model: nn.Module, rows: slice = slice(None)) -> np.ndarray:
    inputs, _ = _tensors(work, DEVICE, rows)
    return torch.cat([model.eval()(batch) for batch in inputs.split(64)]).cpu().numpy()


def _accuracy(work: Workload, model: nn.Module) -> float:
    test = slice(work.pool, None)
    return float(np.mean(logits(work, model, test).argmax(1) == work.labels[test]))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        stride = outputs // inputs
        self.change = nn.Sequential(
            _unit(inputs, outputs, 3, stride), nn.ReLU(), _unit(outputs, outputs)
        )
        self.skip = nn.Identity() if stride == 1 else _unit(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.relu(self.change(x) + self.skip(x))


class _Whiten(nn.Module):
    def __init__(self, channels: int):
        super().__init__()
        from entangle.models import airbench  # Here, since the other baselines never import JAX.

        filters = torch.tensor(airbench.whitening_filters(channels))
        self.register_buffer("filters", torch.cat([filters, -filters], -1).permute(3, 2, 0, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.gelu(functional.conv2d(x - 0.5, self.filters))


class _Head(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(2 / math.sqrt(self.in_features) * x)


def _unit(inputs: int, outputs: int, window: int = 3, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def _model(work: Workload) -> nn.Module:
    """Entangle's architecture, with Flax's initial scale so that accuracies are comparable."""
    if work.model == "mlp":
        layers = [nn.Linear(work.inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
        layers.append(nn.Linear(128, work.classes))
    elif work.model == "cnn":
        layers, (rows, columns, channels) = [], work.inputs.shape[1:]
        for inputs, width in ((channels, 16), (16, 32)):
            layers += [nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.MaxPool2d(2)]
            layers += [nn.GroupNorm(width // 8, width), nn.ReLU()]
        flat = 32 * (rows // 4) * (columns // 4)
        layers += [nn.Flatten(), nn.Linear(flat, 64), nn.ReLU(), nn.Linear(64, work.classes)]
    elif work.model == "airbench":
        channels = work.inputs.shape[-1]
        layers = [_Whiten(channels)]
        for inputs, width in ((8 * channels, 32), (32, 64), (64, 64)):
            convolution = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
            layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(width), nn.GELU()]
            layers += [*_unit(width, width), nn.GELU()]
        layers += [nn.AdaptiveMaxPool2d(1), nn.Flatten(), _Head(64, work.classes, bias=False)]
    else:
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        layers = [_unit(3, 64), nn.ReLU(), *map(_Block, widths, widths[1:])]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, work.classes)]
    model = nn.Sequential(*layers)
    for layer in model.modules():
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if work.model == "airbench" and isinstance(layer, nn.Conv2d):
            layer.weight.data = 0.5 * layer.weight.data + nn.init.dirac_(layer.weight.data.clone())
    return model.to(DEVICE)
