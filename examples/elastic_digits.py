"""Data-parallel training on handwritten digits, while every rank in turn is killed and replaced.

    pip install torch scikit-learn
    tensorwire run -n 4 --restarts 4 examples/elastic_digits.py

There is no checkpoint: the model passes from member to member. Each step's batch is shared among
whoever is there, so the deaths change the result only by rounding.
"""

import os
import signal
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tensorwire as tw

BATCH = 128
STAGE = 300  # Steps. One rank is killed in the middle of each stage but the last.
FULL_SIZE = int(os.environ.get("WORLD_SIZE", 1))
STEPS = (FULL_SIZE + 1) * STAGE


def die_when_due(comm, step):
    is_replacement = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0"
    if not is_replacement and step >= (int(os.environ["RANK"]) + 0.5) * STAGE:
        print(f"step {step}: process {os.getpid()}, now rank {comm.rank}, is killed", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def take_step(comm, model, images, labels, step):
    batch = torch.randint(len(images), [BATCH], generator=torch.manual_seed(step))
    mine = batch[comm.rank :: comm.size]
    loss = torch.nn.functional.cross_entropy(model(images[mine]), labels[mine], reduction="sum")
    gradient = parameters_to_vector(torch.autograd.grad(loss / BATCH, [*model.parameters()]))
    change = 0.5 * (1 - step / STEPS) * comm.all_reduce(gradient)
    vector_to_parameters(parameters_to_vector(model.parameters()) - change, model.parameters())


def train(comm, model, images, labels):
    """Returns the communicator that it ended with."""
    step = 0
    while step < STEPS:
        try:
            if (new := comm.regroup()) is not comm:
                comm = new
                step, weights = comm.broadcast((step, model.state_dict()))
                model.load_state_dict(weights)
            if step % STAGE == 0 and comm.size < FULL_SIZE:
                time.sleep(0.05)  # Or the ranks could be killed faster than they are replaced.
                continue
            die_when_due(comm, step)
            take_step(comm, model, images, labels, step)
            step += 1
        except tw.PeerLostError:
            continue
    return comm


def main():
    if FULL_SIZE < 2:
        raise SystemExit("run this with: tensorwire run -n 4 --restarts 4")
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("f4") / 16 - 0.3, labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.tensor, parts)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    with tw.init(elastic=True) as comm:
        comm = train(comm, model, train_images, train_labels)
        processes = comm.gather(os.getpid())
        if comm.rank == 0:
            accuracy = (model(test_images).argmax(1) == test_labels).float().mean()
            print(f"test accuracy {accuracy:.1%} after {STEPS} steps, on the processes {processes}")


if __name__ == "__main__":
    main()
