"""The examples of servers and of the patterns, as a user runs them."""

import re
import runpy
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support.children import clean_environment, free_port, wait_until

import tensorwire as tw

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def run(size, name, options, *launcher_options, status=0):
    launcher = [sys.executable, "-m", "tensorwire", "run", *launcher_options, "-n", str(size)]
    done = subprocess.run(
        [*launcher, EXAMPLES / name, *options.split()],
        env=clean_environment(HF_HUB_OFFLINE=1),
        capture_output=True,
        text=True,
        timeout=580,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def numbers(pattern, output):
    return [float(found) for found in re.findall(pattern, output)]


def test_distilgpt2_on_two_ranks_has_the_losses_of_one_process():
    output = run(2, "split_gpt2.py", "--steps 2 --sequences 1 --length 16")
    one, two, rough = (
        numbers(rf"{title}, step .*: loss (\S+)", output)
        for title in ("one process", "two ranks", "8 bits")
    )
    assert len(one) == 2 and two == pytest.approx(one, abs=1e-4)
    assert rough != one and rough == pytest.approx(one, rel=0.05)
    assert numbers(r"saving (\d+)%", output) == [72]


def test_asynchronous_sgd_reaches_95_percent_although_a_worker_is_killed():
    output = run(3, "async_sgd.py", "--steps 1000", "--keep-going", status=128 + signal.SIGKILL)
    assert numbers(r"rank 2 is killed at batch (\d+)", output)[0] > 500
    assert numbers(r"test accuracy (\S+)% after (?:999|1000) steps", output)[0] >= 95


def test_elastic_training_reaches_95_percent_although_every_first_rank_is_killed():
    output = run(3, "elastic_digits.py", "", "--restarts", "3")
    assert numbers(r"step (\d+): .* is killed", output) == [150, 450, 750]
    assert numbers(r"test accuracy (\S+)% after 1200 steps", output)[0] >= 95
    first = {*numbers(r"process (\d+), now rank 0, is killed", output)}
    final = {*numbers(r"\d+", output.partition("on the processes")[2])}
    assert len(first) == len(final) == 3 and first.isdisjoint(final)


def test_the_actor_learner_balances_the_pole_while_actors_come_and_go():
    command = [sys.executable, EXAMPLES / "actor_learner.py"]
    output = subprocess.check_output(command, env=clean_environment(), text=True, timeout=120)
    lengths = numbers(r": (\d+) steps", output)
    assert lengths[0] < 50 and lengths[-1] >= 195
    # Three run at once, so the rest have replaced others.
    assert numbers(r"from (\d+) actors", output)[0] > 3


def test_an_actor_that_is_playing_when_the_learner_finishes_ends_quietly(monkeypatch):
    example = runpy.run_path(str(EXAMPLES / "actor_learner.py"))["act"].__globals__

    def play(*_):
        policy.close()
        server.close()
        wait_until(lambda: learner.lost)

    with (
        tw.listen("tcp://127.0.0.1:0") as server,
        tw.connect(server.address) as learner,
        tw.Publisher(server) as policy,
    ):
        policy.publish(np.zeros(4))
        monkeypatch.setattr(tw, "connect", lambda _: learner)
        example["play"] = play
        example["act"](server.address, None)


def test_federated_averaging_learns_from_every_site():
    output = run(3, "federated_averaging.py", "--rounds 3")
    accuracies = numbers(r"1397 examples, test accuracy (\S+)%", output)
    assert len(accuracies) == 3 and accuracies[-1] > 90


def test_streaming_inference_with_a_short_last_batch():
    output = run(3, "streaming_inference.py", "--rows 203 --batch 8")
    assert "26 batches, the last of 3 rows, equal to" in output


def test_the_service_batches_clients_that_start_and_stop_freely():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    address = f"tcp://127.0.0.1:{free_port()}"
    prompts = ["The capital of France is", "Once upon a time, in a small village by the sea,"]

    def start(*words):
        command = [sys.executable, EXAMPLES / "batching_service.py", *words, "--address", address]
        env = clean_environment(HF_HUB_OFFLINE=1)
        process = stack.enter_context(
            subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        )
        stack.callback(process.kill)
        return process

    with ExitStack() as stack:
        doomed = start("ask", "Hello", "--tokens", "900")  # Before its server.
        server = start("serve", "--patience", "0.1", "--batch", "2")
        next(line for line in server.stdout if line.startswith("a batch of 1"))
        asking = [start("ask", prompt, "--tokens", "6") for prompt in prompts]
        next(line for line in server.stdout if line.startswith("a batch of 2"))
        doomed.kill()
        with tw.connect(address) as rude, pytest.raises(tw.PeerLostError, match="token numbers"):
            rude.sendrecv(np.ones(3), 0, 0)
        texts = [one.communicate()[0] for one in asking]
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for prompt, text in zip(prompts, texts, strict=True):
        tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)
        assert text == tokenizer.decode(tokens[0]) + "\n"


def test_cumulative_sums_with_uneven_and_empty_blocks():
    output = run(3, "cumulative_sum.py", "--shape 7 2 --split rows columns --axis 0 1")
    assert output.count("equal to NumPy's") == 4
