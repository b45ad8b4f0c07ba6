"""Each member of torch's `ProcessGroup`, `Backend`, `ProcessGroupGloo` and `Work` acts as on gloo.

One that a new torch adds fails here until it is served or listed.
"""

import re
from datetime import timedelta

import numpy as np
import pytest
from support.process_groups import REPLACED

torch = pytest.importorskip("torch")
dist = torch.distributed
c10d = torch._C._distributed_c10d
CPU, SECONDS = torch.device("cpu"), timedelta(seconds=50)

# Members that are not compared here, and why.
EXEMPT = {
    "_pybind11_conduit_v1_": "it is pybind's",
    "_register_backend": "test_by_hand.py has it",
    "_set_default_backend": "test_by_hand.py has it",
    "_wait_for_pending_works": "gloo has no completion hooks",
    "merge_remote_group": "test_groups.py has it",
    "split_group": "test_groups.py has it",
    "shrink": "gloo cannot, and test_shrinking.py has ours",
    "supports_shrinking": "likewise",
    "unbox": "`boxed` covers it",
    "name": "ours says tensorwire",
    "supports_splitting": "torch would pass ours to NCCL",
    "create_default_device": "it looks up this host's name",
    "reconfigure": "a group that asks for it keeps gloo",
    "get_reconfigure_handle": "likewise",
    "supports_reconfigure": "likewise",
    "register_pre_hook": "ours raises, since only C++ can call such a hook",
    "register_post_hook": "likewise",
    "block_current_stream": "it needs a GPU",
}
if torch.__version__ < "2.16":
    EXEMPT["get_future_result"] = "ours has one, and gloo's may raise"
if torch.__version__ < "2.13":
    EXEMPT |= {"exception": "gloo's cannot be called", "alltoall": "gloo may have none"}
CALLS_WITH_TENSORS = re.compile(r"gather|scatter|reduce|broadcast|all_?to|barrier$|^send|^recv")


def members(*classes):
    names = {name for cls in classes for name in vars(cls) if not name.startswith("__")}
    return sorted(names - {*EXEMPT})


def outcome(owner, name, arguments):
    """Plain data. Of errors, only that there is one."""
    try:
        value = getattr(owner, name)
        if callable(value) and not isinstance(value, type):
            value = value(*arguments.get(name, ()))
    except RuntimeError:
        return "raises"
    except AttributeError:
        return "is missing"
    if isinstance(value, dist.ProcessGroup):
        return value.size(), value.group_name
    if isinstance(value, torch.Future):
        value = value.wait()
    if name == "_device_types":
        return sorted(map(str, value))
    if name in ("_id", "_backend_id") or re.search(" at 0x|ScriptObject", repr(value)):
        return isinstance(value, c10d.ProcessGroupGloo) or type(value).__name__
    return repr(value)


def try_plain_members(place):
    group = dist.new_group()
    backend = group._get_backend(CPU)
    shared = {
        "set_timeout": [SECONDS],
        "_set_default_timeout": [2 * SECONDS],
        "_add_ephemeral_timeout": [SECONDS],
        "_register_on_completion_hook": [print],
        "register_abort_hook": [1, list],
        **dict.fromkeys([f"unregister_{one}_hook" for one in ("abort", "pre", "post")], (1,)),
    }
    of_group = {
        **dict.fromkeys(["_get_backend", "get_backend"], (CPU,)),
        **dict.fromkeys(["_start_coalescing", "_end_coalescing"], (CPU,)),
        "_backend_id": [dist.ProcessGroup.BackendType.GLOO],
        "_set_group_name": ["1"],
        "_set_group_desc": ["described"],
    }
    of_backend = {
        **dict.fromkeys(["supports_tensor_alloc", "eager_connect_single_device"], (CPU,)),
        "setUsePgForSymmMemRendezvous": [False],
        "_set_group_uid": ["1"],
        "split": [dist.HashStore(), [place.rank], dist.new_group()._get_backend(CPU).options],
        "merge": [dist.HashStore(), dist.new_group()._get_backend(CPU).options, 0, 1],
    }
    backend_names = members(c10d.Backend, c10d.ProcessGroupGloo)
    seen = {}
    for title, owner, names, arguments in [
        ("group", group, members(dist.ProcessGroup), shared | of_group),
        ("backend", backend, backend_names, shared | of_backend),
    ]:
        for name in names:
            if name == "allocate_tensor":
                with pytest.raises(RuntimeError):
                    backend.allocate_tensor(1, dtype=torch.uint8, device=CPU)
            elif name == "create_device":
                seen[name] = type(backend.create_device(interface="lo")).__name__
            elif name not in ("abort", "shutdown") and not CALLS_WITH_TENSORS.search(name):
                seen[f"{title}.{name}"] = outcome(owner, name, arguments)
    fields = "_timeout", "backend", "group_name", "global_ranks_in_group"
    seen["options"] = [getattr(backend.options, field) for field in fields]
    place.meet()
    return seen, group.abort(), backend.abort(), group.shutdown(), backend.shutdown()


def test_the_members_of_a_group_and_its_backend(as_on_gloo):
    [(seen, *_), _] = as_on_gloo(2, try_plain_members)
    assert seen["group._get_backend_name"] == "'gloo'" and seen["group._get_backend"] is True


def try_works(place):
    group, x = dist.group.WORLD, torch.ones(2)
    works = [group.allreduce([x + 1]), group.barrier(), group.allgather([[x + 1, x + 1]], [x + 1])]
    assert all(work.wait(30.0) for work in works)
    seen = [{name: outcome(work, name, {}) for name in members(dist.Work)} for work in works]
    peer = 1 - place.rank
    for start in lambda: group.recv([x + 1], peer, 0), lambda: group.recv_anysource([x + 1], 0):
        receive, send = start(), group.send([x], peer, 0)
        assert receive.wait() and send.wait()
        seen += [receive._source_rank(), receive._get_op_type(), send._get_op_type()]
    return seen, group._get_sequence_number_for_group()


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_members_of_a_work(as_on_gloo):
    assert as_on_gloo(2, try_works)[0][1] == 7


def overloads(method):
    """Each signature's parameters, as their names and types."""
    for line in re.findall(r"^(?:\d+\. )?\w+\(self: [\w.]+,? ?(.*)\) -> ", method.__doc__, re.M):
        yield re.findall(r"(\w+): (.+?)(?: = .+?)?(?=, \w+: |$)", line)


def argument_for(method, name, kind, rank, odd):
    """With `odd`, of the other types that torch's binding takes."""
    is_output = name.startswith(("output", "tensor", "arg0"))
    has_parts = "gather" in method if is_output else "scatter" in method
    sequence = tuple if odd else list

    def tensor(count=2):
        return torch.arange(count) + 10.0 * rank + is_output

    if "Options" in kind:
        return getattr(c10d, kind.rpartition(".")[2])()
    if "timedelta" in kind:
        return 50.0 if odd else SECONDS
    if "ReduceOp" in kind:
        return dist.ReduceOp.MAX if odd else dist.ReduceOp(dist.ReduceOp.MAX)
    if name.endswith("split_sizes"):
        return np.array([1, 1]) if odd else [1, 1]
    if "Tensor" not in kind:
        number = 1 - rank if name.endswith("Rank") else 0
        return np.int16(number) if odd else number
    depth = kind.count("Sequence")
    if has_parts and rank and method in ("gather", "scatter"):
        return sequence()
    if method == "allgather_coalesced" and is_output:
        return sequence(sequence([tensor()]) for _ in range(2))
    if has_parts and (depth == 0 or "coalesced" in method):
        return sequence([tensor(4)]) if depth else tensor(4)
    made = tensor()
    if has_parts or method == "alltoall":
        made, depth = sequence([tensor(), tensor() + 1]), depth - 1
    return sequence([made]) if depth else made


def try_overloads(place):
    group, seen = dist.group.WORLD, {}
    for owner, cls in (group, dist.ProcessGroup), (group._get_backend(CPU), c10d.Backend):
        for method in filter(CALLS_WITH_TENSORS.search, members(cls)):
            for number, parameters in enumerate(overloads(getattr(cls, method))):
                for odd in False, True:
                    named = {n: argument_for(method, n, k, place.rank, odd) for n, k in parameters}
                    if method in ("gather_single", "gather_into_tensor"):
                        with pytest.raises(RuntimeError):  # Torch has them, and gloo has not.
                            call(owner, method, named, odd)
                        continue
                    works = [call(owner, method, named, by_name=odd and "arg0" not in named)]
                    if method.startswith(("send", "recv")):
                        other = owner.recv if method == "send" else owner.send
                        works.append(other([torch.ones(2)], 1 - place.rank, 0))
                    assert all(work is None or work.wait() for work in works)
                    tensors = [v for n, v in named.items() if "Tensor" in dict(parameters)[n]]
                    is_scratch = method == "reduce" and place.rank
                    seen[cls.__name__, method, number, odd] = is_scratch or repr(tensors)
    return seen


def call(owner, method, named, by_name):
    function = getattr(owner, method)
    return function(**named) if by_name else function(*named.values())


def test_every_overload_by_position_and_by_keyword(as_on_gloo):
    assert len(as_on_gloo(2, try_overloads)[0]) > 100


def try_bad_arguments(place, through_backend):
    """Each is refused before anything is sent, with words that programs look for."""
    owner = dist.group.WORLD._get_backend(CPU) if through_backend else dist.group.WORLD
    x, double, long = torch.zeros(1), torch.zeros(1).double(), torch.zeros(2)
    sparse, own, other = long.to_sparse(), place.rank, 1 - place.rank

    def at(kind, root, root_tensor=None):
        options = kind()
        options.rootRank = root
        if root_tensor is not None:
            options.rootTensor = root_tensor
        return options

    cast, reduce = dist.BroadcastOptions, dist.ReduceOptions
    gather, scatter = dist.GatherOptions, dist.ScatterOptions
    cases = [
        ("invalid root rank", "broadcast", [x], at(cast, -1)),
        ("invalid root rank", "reduce", [x], at(reduce, 2)),
        ("invalid root rank", "gather", [], [x], at(gather, 2)),
        ("invalid root rank", "scatter", [x], [], at(scatter, -1)),
        ("invalid root tensor", "broadcast", [x], at(cast, own, 1)),
        ("invalid root tensor", "reduce", [x], at(reduce, own, 1)),
        ("invalid tensor type", "broadcast", [x, double]),
        ("invalid tensor size", "allreduce", [x, long]),
        ("invalid tensor layout", "allreduce", [long, sparse]),
        ("unsupported reduction operation", "allreduce", [sparse], dist.ReduceOp.MAX),
        ("single-element tensor list", "reduce", [x, x], at(reduce, own)),
        ("single-element input tensor list", "gather", [], [x, x], at(gather, 0)),
        ("single-element output list", "gather", [], [x], at(gather, own)),
        ("single-element output tensor list", "scatter", [x, x], [], at(scatter, 0)),
        ("single-element input list", "scatter", [x], [], at(scatter, own)),
        ("Incorrect output list size 1. Output list", "gather", [[x]], [x], at(gather, own)),
        ("Incorrect input list size 3. Input list", "scatter", [x], [[x] * 3], at(scatter, own)),
        ("invalid tensor type", "gather", [[double] * 2], [x], at(gather, own)),
        ("invalid tensor size", "scatter", [x], [[long] * 2], at(scatter, own)),
        ("lists to have the same length", "allgather", [[x] * 2] * 2, [x]),
        ("invalid output tensor list", "allgather", [[x]], [x]),
        ("invalid tensor type", "allgather", [[x, double]], [x]),
        ("equal to world size", "allgather_coalesced", [[x]] * 3, [x]),
        ("invalid tensor type at index 0", "allgather_coalesced", [[x], [double]], [x]),
    ]
    if through_backend:  # Our groups take some of these, and gloo's fail before they get to gloo.
        cases += [
            ("requires non-empty tensor list", "allreduce", []),
            ("requires non-empty tensor list", "allreduce_coalesced", []),
            ("must all have the same type", "allreduce_coalesced", [x, double]),
            ("invalid tensor layout at index 1", "allreduce_coalesced", [long, sparse]),
            ("unsupported layout", "allreduce_coalesced", [sparse]),
            ("requires non-empty input tensor list", "allgather", [], []),
            ("invalid tensor size", "allgather", [[x, long]], [x]),
            ("invalid size of output tensor at index 0", "allgather_coalesced", [[long], [x]], [x]),
            ("requires empty output on non-root", "gather", [[x] * 2], [x], at(gather, other)),
            ("requires empty input on non-root", "scatter", [x], [[x] * 2], at(scatter, other)),
        ]
    for words, method, *arguments in cases:
        with pytest.raises(RuntimeError, match=words):
            getattr(owner, method)(*arguments)
    for arguments, named in ([], {}), (["x"], {}), ([x, "x"], {}), ([x], {"colour": 1}):
        with pytest.raises(TypeError):
            owner.allreduce(*arguments, **named)
    owner.allreduce([x.add_(1)]).wait()
    return x.item()


@pytest.mark.parametrize("through_backend", [False, True])
def test_what_gloo_refuses_is_refused_in_its_words(as_on_gloo, through_backend):
    assert as_on_gloo(2, try_bad_arguments, through_backend, backend="tensorwire") == [2, 2]


@pytest.mark.parametrize("backend", ["gloo", "tensorwire", REPLACED])
def test_each_way_to_set_a_timeout(run_dist, backend):
    def check(place):
        short, x = timedelta(milliseconds=20), torch.ones(1)
        for shorten in (
            lambda group: group.set_timeout(short),
            lambda group: group._get_backend(CPU)._set_default_timeout(short),
            lambda group: dist.distributed_c10d._set_pg_timeout(short, group),
        ):
            shorten(group := dist.new_group())
            assert group._get_backend(CPU).options._timeout == short
            place.meet()  # Gloo hangs up at a timeout, which would fail a peer's `new_group`.
            if place.rank == 0:
                with pytest.raises(RuntimeError, match="Timed out waiting 20ms"):
                    dist.all_reduce(x, group=group)
            place.meet()
        group = dist.new_group()
        place.meet()
        if place.rank == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 20ms"):
                group.allreduce(x, dist.ReduceOp.SUM, short).wait()
        place.meet()

    run_dist(2, check, backend=backend)
