"""An actor-learner that learns to balance a pole on a cart, while its actors come and go.

    python examples/actor_learner.py

The learner is a server, and publishes its weights. Each actor subscribes, plays some episodes with
the newest, and sends back a dataclass. After a few turns it leaves or is killed, and the learner
starts another. With `--join ADDRESS`, this is one more actor for a learner that is running.
"""

import argparse
import contextlib
import itertools
import os
import signal
import subprocess
import sys
from dataclasses import dataclass

import numpy as np

import tensorwire as tw

EPISODES = 32  # That an actor plays side by side.
LONGEST = 200  # Steps of an episode.
GOAL = 195  # The mean length at which the task counts as learnt.
TURNS = 4  # Of an actor that the learner starts.
SCALE = np.array([1.0, 1.0, 0.1, 1.0])  # Usual sizes of position, speed, angle and angular speed.


@tw.register
@dataclass
class Trajectories:
    version: int  # Of the weights that played them.
    states: np.ndarray  # By step, then by episode.
    pushes_right: np.ndarray
    chances: np.ndarray  # That those weights gave to pushing right.
    is_running: np.ndarray


def advance(states, pushes_right):
    """The cart and pole of Barto, Sutton and Anderson (1983), 20 ms later."""
    _, speed, angle, spin = states.T
    cart, pole, half_length = 1.0, 0.1, 0.5
    sine, cosine, mass = np.sin(angle), np.cos(angle), cart + pole
    drive = (np.where(pushes_right, 10.0, -10.0) + pole * half_length * spin**2 * sine) / mass
    turning = (9.8 * sine - cosine * drive) / (half_length * (4 / 3 - pole * cosine**2 / mass))
    acceleration = drive - pole * half_length * turning * cosine / mass
    return states + 0.02 * np.stack([speed, acceleration, spin, turning], axis=1)


def chance_of_right(weights, states):
    return 0.5 + 0.5 * np.tanh(states / SCALE @ weights)


def play(weights, version, random):
    states, is_running = random.uniform(-0.05, 0.05, (EPISODES, 4)), np.ones(EPISODES, bool)
    steps = []
    while len(steps) < LONGEST and is_running.any():
        chances = chance_of_right(weights, states)
        pushes_right = random.random(EPISODES) < chances
        steps.append((states, pushes_right, chances, is_running))
        states = np.where(is_running[:, None], advance(states, pushes_right), states)
        is_running = is_running & (abs(states[:, 0]) < 2.4) & (abs(states[:, 2]) < np.radians(12))
    return Trajectories(version, *map(np.stack, zip(*steps, strict=True)))


def improve(weights, played):
    """A step of policy gradient, corrected for the age of the weights that played."""
    steps_left = played.is_running[::-1].cumsum(0)[::-1]
    usual = steps_left.sum(1, keepdims=True) / played.is_running.sum(1, keepdims=True)
    chances = chance_of_right(weights, played.states)
    now, then = (np.where(played.pushes_right, p, 1 - p) for p in (chances, played.chances))
    worth = (steps_left - usual) * np.minimum(now / then, 1) * played.is_running
    gradient = np.tensordot(worth * (played.pushes_right - chances), played.states / SCALE, 2)
    return weights + 0.03 * gradient / (np.linalg.norm(gradient) or 1)


def act(address, turns):
    random = np.random.default_rng()
    with tw.connect(address) as learner, tw.Subscriber(learner, 0) as policy:
        for weights in itertools.islice(policy, turns):
            played = play(weights, policy.version, random)
            with contextlib.suppress(tw.PeerLostError):  # The subscriber tells how it has ended.
                learner.send(played, 0)
        if turns and learner.rank % 2:
            os.kill(os.getpid(), signal.SIGKILL)


def learn(server, keep_actors_running):
    weights, actors = np.zeros(4), set()
    with tw.Publisher(server) as policy:
        policy.publish(weights)
        while True:
            keep_actors_running()
            if not server.probe(timeout=0.05):
                continue
            played, status = server.recv_from()
            actors.add(status.source)
            length = played.is_running.sum(0).mean()
            print(f"actor {status.source}, version {played.version}: {length:.0f} steps")
            if length >= GOAL:
                return print(f"learnt in {policy.version} versions, from {len(actors)} actors")
            weights = improve(weights, played)
            policy.publish(weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3, help="how many to keep running")
    parser.add_argument("--join", metavar="ADDRESS", help="be an actor for the learner there")
    parser.add_argument("--turns", type=int, help="after which that actor goes")
    arguments = parser.parse_args()
    if arguments.join:
        return act(arguments.join, arguments.turns)
    running = []

    def keep_actors_running():
        running[:] = [actor for actor in running if actor.poll() is None]
        command = [sys.executable, __file__, "--join", server.address, "--turns", str(TURNS)]
        running.extend(subprocess.Popen(command) for _ in range(arguments.actors - len(running)))

    with tw.listen("tcp://127.0.0.1:0") as server:
        print(f"the learner is at {server.address}", flush=True)
        try:
            learn(server, keep_actors_running)
        finally:
            for actor in running:
                actor.kill()
                actor.wait()


if __name__ == "__main__":
    main()
