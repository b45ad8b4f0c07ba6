"""The cases that the plot shows."""

from benchmarks.suite.cases import hosts

MESSAGES = ("bulk-used", "stream", "exchange", "produce")
COLLECTIVES = ("broadcast", "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "barrier")
HOSTS = tuple(name for name in hosts.CASES if name.startswith("hosts-"))
DRAWN = {"sweep", *MESSAGES, *COLLECTIVES, *HOSTS}
