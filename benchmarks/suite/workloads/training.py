"""Whole training steps through torch.distributed, checked against the same steps in one process."""

import copy
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from benchmarks.suite.trial import Trial, require

MICRO_BATCHES = 16
STAGE_WIDTH = 128
DDP_LAYERS = 6
DDP_BATCH = 8


def _layers(count: int, width: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(count)))


def _verify_gradients(ours: Iterable[Tensor], reference: Iterable[Tensor]) -> None:
    for got, wanted in zip(ours, reference, strict=True):
        assert got.grad is not None and wanted.grad is not None
        require((got.grad - wanted.grad).norm() <= 1e-4 * wanted.grad.norm())


def pipeline(trial: Trial, scheduled: bool) -> float:
    """Forward and backward through two stages, for micro-batches of `size` bytes.

    It is `scheduled` by torch's 1F1B, or else written with `dist.send` and `dist.recv`.
    """
    rank, rows = trial.library.rank, max(1, trial.size // (4 * STAGE_WIDTH))
    reference = _layers(2, STAGE_WIDTH)
    stage = copy.deepcopy(reference[rank])
    inputs, targets = torch.randn(2, MICRO_BATCHES * rows, STAGE_WIDTH)
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, 2, torch.device("cpu")), MICRO_BATCHES, mse_loss
    )

    def by_schedule() -> None:
        stage.zero_grad()
        if trial.leads:
            schedule.step(inputs)
        else:
            schedule.step(target=targets)

    def first_stage() -> None:
        stage.zero_grad()
        outputs = []
        for batch in inputs.split(rows):
            outputs.append(stage(batch))
            dist.send(outputs[-1].detach(), 1)
        for output in outputs:
            dist.recv(gradient := torch.empty_like(output), 1)
            output.backward(gradient)

    def last_stage() -> None:
        stage.zero_grad()
        losses = []
        for target in targets.split(rows):
            dist.recv(batch := torch.empty_like(target), 0)
            losses.append((batch, mse_loss(stage(batch.requires_grad_()), target) / MICRO_BATCHES))
        for batch, loss in losses:
            loss.backward()
            dist.send(batch.grad, 0)

    seconds = trial.time(by_schedule if scheduled else first_stage if trial.leads else last_stage)
    mse_loss(reference(inputs), targets).backward()
    _verify_gradients(stage.parameters(), reference[rank].parameters())
    return seconds


def ddp(trial: Trial) -> float:
    """Forward, backward and an SGD step of a model with about `size` bytes of parameters."""
    library, width = trial.library, max(1, math.isqrt(trial.size // (4 * DDP_LAYERS)))
    model = DistributedDataParallel(_layers(DDP_LAYERS, width))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs, targets = torch.randn(2, library.size, DDP_BATCH, width)

    def find_gradients() -> None:
        optimizer.zero_grad()
        mse_loss(model(inputs[library.rank]), targets[library.rank]).backward()

    def step() -> None:
        find_gradients()
        optimizer.step()

    step()  # DDP rebuilds its buckets in the step after its first.
    seconds = trial.time(step)
    reference = _layers(DDP_LAYERS, width)
    reference.load_state_dict(model.module.state_dict())
    find_gradients()
    mse_loss(reference(inputs), targets).backward()
    _verify_gradients(model.parameters(), reference.parameters())
    return seconds
