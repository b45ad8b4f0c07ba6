"""Asynchronous SGD through a parameter server, on handwritten digits. One worker is killed.

    pip install torch scikit-learn
    tensorwire run --keep-going -n 4 examples/async_sgd.py

Rank 0 serves. The others take batch numbers from a shared counter, so a death costs only the batch
in hand. The launcher still reports it, and exits with status 137.
"""

import argparse
import os
import signal

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tensorwire as tw
from tensorwire import params


def serve(comm, model, images, labels):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    server = params.Server(comm, dict(model.named_parameters()), optimizer=optimizer)
    server.serve()
    accuracy = (model(images).argmax(1) == labels).float().mean()
    print(f"test accuracy {accuracy:.1%} after {server.steps} steps")


def work(comm, model, images, labels, steps):
    with params.Client(comm) as client:
        client.barrier()
        while True:
            number = client.add("batches")
            if comm.rank == comm.size - 1 and number > steps // 2:
                print(f"rank {comm.rank} is killed at batch {number}", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            if number > steps:
                break
            client.get_many(out=model.state_dict())
            chosen = torch.randint(len(images), [64], generator=torch.manual_seed(number))
            loss = torch.nn.functional.cross_entropy(model(images[chosen]), labels[chosen])
            model.zero_grad()
            loss.backward()
            client.push({name: one.grad for name, one in model.named_parameters()})
            if number % max(steps // 10, 1) == 0:
                client.configure(lr=0.3 * (1.05 - number / steps))
                print(f"batch {number} of {steps}, on rank {comm.rank}: loss {loss.item():.3f}")
        client.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    steps = parser.parse_args().steps
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("f4") / 16 - 0.3, labels, random_state=0)
    train_images, test_images, train_labels, test_labels = map(torch.tensor, parts)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    with tw.init() as comm:
        if comm.size < 3:
            raise SystemExit("run this with: tensorwire run --keep-going -n 4")
        if comm.rank == 0:
            serve(comm, model, test_images, test_labels)
        else:
            work(comm, model, train_images, train_labels, steps)


if __name__ == "__main__":
    main()
