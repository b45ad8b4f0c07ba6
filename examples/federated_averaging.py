"""Federated averaging: sites train on data of their own, and share only state dicts.

    pip install torch scikit-learn
    tensorwire run -n 4 examples/federated_averaging.py

Rank 0 serves. In each round every site adds its state dict, weighted by its number of examples, to
a sum on the server, and goes on from the mean. A site that dies is simply missing from the sum.
"""

import argparse

import torch
from torch import nn

import tensorwire as tw
from tensorwire import params


def load_data(site, sites):
    """A site's share of the digits, larger for later sites, and the common test set."""
    from sklearn.datasets import load_digits

    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    torch.manual_seed(0)
    test, train = torch.randperm(len(images)).tensor_split([400])
    ours = train[torch.multinomial(torch.arange(1.0, sites + 1), len(train), True) == site]
    return (images[ours], labels[ours]), (images[test], labels[test])


def train_one_epoch(model, images, labels):
    optimizer = torch.optim.SGD(model.train().parameters(), lr=0.2)
    for batch in torch.randperm(len(images)).tensor_split(max(len(images) // 32, 1)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


def take_part(client, site, sites, rounds):
    (images, labels), (test_images, test_labels) = load_data(site, sites)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))
    client.store("start", model.state_dict(), "first")
    client.get("start", model.state_dict())
    for number in range(1, rounds + 1):
        train_one_epoch(model, images, labels)
        weighted = {name: value * len(images) for name, value in model.state_dict().items()}
        client.store(f"round {number}", (weighted, len(images)), "accumulate")
        client.barrier()
        total, count = client.get(f"round {number}")
        model.load_state_dict({name: value / count for name, value in total.items()})
        if client.add(f"readers {number}") == sites:  # The last one tidies up and reports.
            client.delete(f"round {number}")
            accuracy = (model.eval()(test_images).argmax(1) == test_labels).float().mean()
            print(f"round {number} of {rounds}: {count} examples, test accuracy {accuracy:.1%}")
    client.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=10)
    rounds = parser.parse_args().rounds
    with tw.init() as comm:
        if comm.size < 2:
            raise SystemExit("run this with: tensorwire run -n 4")
        if comm.rank == 0:
            params.Server(comm).serve()
        else:
            take_part(params.Client(comm), comm.rank - 1, comm.size - 1, rounds)


if __name__ == "__main__":
    main()
