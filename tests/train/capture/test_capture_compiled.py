"""A replay keeps compiled code and Triton kernels, and gives the bits of the same step without ``capture``."""

import contextlib
import dataclasses
import functools
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from capturing import Bench, compare, plain_step, repeat, train_on
from harness import gpu_kernels, on_real_devices, python
from torch import nn
from torch._inductor.utils import fresh_cache
from torch.utils.checkpoint import checkpoint

import fusestep
from fusestep.train.capture import audit, tracer

pytestmark = pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch cannot record compiled code")

#: Inductor takes seconds for each graph on the CPU, so only one test uses it there.
BACKEND = {"cpu": "aot_eager", "cuda": "inductor"}


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Each test compiles twice, and must get the same kernels. So no other process may write to its cache."""
    torch.compiler.reset()
    with fresh_cache() if torch.cuda.is_available() else contextlib.nullcontext():
        yield


@pytest.fixture
def on_cpu_too(monkeypatch):
    monkeypatch.setattr(tracer, "COMPILED_DEVICES", {"cpu", "cuda"})


def whole_model(bench, compiled):
    model, opt = compiled(bench.model), bench.opt
    return lambda x: train_on(opt, model(x).square().mean())


def blocks(bench, compiled):
    bench.model[0], bench.model[3] = compiled(bench.model[0]), compiled(bench.model[3])
    return plain_step(bench)


def loss_function(bench, compiled):
    model, opt, loss = bench.model, bench.opt, compiled(lambda out: F.dropout(out).logsumexp(1).mean())
    return lambda x: train_on(opt, loss(model(x)))


def whole_step(bench, compiled):
    """The step's graph breaks run uncompiled, the optimizer among them."""
    return compiled(plain_step(bench))


def checkpointed(bench, compiled):
    first, rest, opt = bench.model[:3], compiled(bench.model[3:]), bench.opt
    return lambda x: train_on(opt, checkpoint(rest, first(x), use_reentrant=False).square().mean())


@on_real_devices
@pytest.mark.parametrize("define", [whole_model, blocks, loss_function, whole_step, checkpointed])
def test_compiled_code_is_replayed_and_never_compiled_again(define, place, on_cpu_too):
    def drive(bench, step):
        first = step(bench.x())
        with torch.compiler.set_stance("default" if define is whole_step else "fail_on_recompile"):
            return [first, *repeat(bench, step)]

    compiled = functools.partial(torch.compile, backend=BACKEND[place])
    assert compare(place, lambda bench: define(bench, compiled), drive).replays == 6


@on_real_devices
def test_inductor_with_accumulation_a_scheduler_skips_and_periodic_checks(place, on_cpu_too, monkeypatch):
    monkeypatch.setattr(audit, "PERIOD", 3)
    monkeypatch.setattr(audit, "FULL_EVERY", 2)

    def define(bench):
        model, opt = torch.compile(bench.model, fullgraph=True), bench.opt

        def step(x, weight, last):
            (loss := weight * model(x).square().mean()).backward()
            if last:
                opt.step()
                opt.zero_grad()
            return loss

        return step

    def drive(bench, step):
        schedule, results = torch.optim.lr_scheduler.OneCycleLR(bench.opt, 0.1, total_steps=12), []
        for index in range(22):
            results.append(step(bench.x(), weight=torch.inf if index == 12 else 1 / (1 + index), last=index % 2 == 1))
            if index % 2:
                schedule.step()
        assert bench.opt.step_count == 10
        return results

    stats = compare(place, define, drive)
    assert (stats.replays, stats.reasons["a periodic check"]) == (12, 5)


@on_real_devices
def test_a_replay_runs_what_the_back_end_made(place, on_cpu_too):
    def tripling(graph, examples):
        return lambda *inputs: [3 * output for output in graph(*inputs)]

    assert compare(place, lambda bench: whole_model(bench, torch.compile(backend=tripling))).replays == 5


def test_on_the_cpu_every_call_runs_the_compiled_code_with_one_warning():
    calls = []

    def counting(graph, examples):
        return lambda *inputs: calls.append(1) or graph(*inputs)

    compiled = torch.compile(backend=counting, fullgraph=True)
    stats = compare("cpu", lambda bench: whole_model(bench, compiled), warns="replayed only on a GPU")
    assert (len(calls), stats.recordings, stats.replays) == (16, 1, 0)


@on_real_devices
def test_new_shapes_follow_the_compiler_to_its_dynamic_graph(place, on_cpu_too):
    def drive(bench, step):
        return [step(bench.x(rows)) for rows in [5] * 5 + [7] * 4 + [5] * 4]

    def define(bench):
        torch.compiler.reset()
        return whole_model(bench, torch.compile(backend=BACKEND[place]))

    stats = compare(place, define, drive)
    assert stats.replays >= 6 and stats.recordings >= 5


@on_real_devices
def test_compiling_later_and_switching_the_compiler_off(place, on_cpu_too):
    def drive(bench, step):
        results = repeat(bench, step)
        bench.model[4].forward = torch.compile(bench.model[4].forward, backend=BACKEND[place])
        results += repeat(bench, step)
        with torch.compiler.set_stance("force_eager"):
            return results + repeat(bench, step)

    stats = compare(place, drive=drive)
    assert (stats.graphs, stats.replays) == (3, 17)


@on_real_devices
@pytest.mark.parametrize("how", ["position", "keyword", "tuple", "attribute", "closure", "partial", "beside a list"])
def test_each_value_of_a_number_for_compiled_code_is_a_case(how, place, on_cpu_too):
    def define(bench):
        torch.compiler.reset()
        model, opt, compiled = bench.model, bench.opt, torch.compile(backend="aot_eager", fullgraph=True)
        scaled = compiled(lambda out, w: out * (w[0] if how == "tuple" else w.w[0] if how == "attribute" else w))

        def beside_a_list(out, w):
            compiled(lambda found, w: found.append(out * w))(found := [], w)
            return found[0]

        ways = {
            "position": scaled,
            "keyword": lambda out, w: scaled(out, w=w),
            "tuple": lambda out, w: scaled(out, (w,)),
            "attribute": lambda out, w: scaled(out, types.SimpleNamespace(w=(w,))),
            "closure": lambda out, w: compiled(lambda out: out * w)(out),
            "partial": lambda out, w: compiled(lambda f, out: f(out))(functools.partial(operator.mul, w), out),
            "beside a list": beside_a_list,
        }
        return lambda x, w: train_on(opt, ways[how](model(x), w).square().mean())

    assert compare(place, define, lambda bench, step: [step(bench.x(), w=0.5 + n % 2) for n in range(12)]).replays >= 6


@on_real_devices
def test_a_number_that_compiled_code_cannot_reach_stays_an_input(place, on_cpu_too):
    @dataclasses.dataclass
    class Odd:
        unset: int = dataclasses.field(init=False)

    def define(bench):
        model, opt, odd = bench.model, bench.opt, {"odd": Odd()}
        forward, odd["itself"] = torch.compile(lambda x, odd: model(x), backend="aot_eager"), odd

        def step(x, batch):
            w = batch["w"]
            return train_on(opt, sum(w * row.square().mean() for row in forward(x, odd)))

        return step

    assert compare(place, define, lambda bench, step: [step(bench.x(), {"w": n / 9}) for n in range(9)]).replays == 6


def test_an_argument_that_is_a_view_needs_no_other_compilation(on_cpu_too):
    def drive(bench, step):
        step((data := bench.x(20))[2:7])
        with torch.compiler.set_stance("fail_on_recompile"):
            return [step(data[n : n + 5]) for n in range(2, 7)]

    compiled = torch.compile(backend="eager", dynamic=True)
    assert compare("cpu", lambda bench: torch.compiler.reset() or whole_model(bench, compiled), drive).replays == 3


@pytest.mark.gpu
def test_a_shape_that_depends_on_values_runs_eagerly():
    def define(bench):
        model, opt, loss = (
            bench.model,
            bench.opt,
            torch.compile(lambda out: out[out > 0].square().mean(), fullgraph=True),
        )
        return lambda x: train_on(opt, loss(model(x)))

    compare("cuda", define, warns="compiled code depends on a tensor's values")


@on_real_devices
def test_a_number_that_the_step_sets_on_a_compiled_model(place, on_cpu_too):
    def define(bench):
        torch.compiler.reset()
        step, dropout = whole_model(bench, torch.compile(backend="eager")), bench.model[3]
        return lambda x, *, p: setattr(dropout, "p", p) or step(x)

    compare(place, define, lambda bench, step: [step(bench.x(), p=n / 9) for n in range(4)], warns="changes model.3.p")


@on_real_devices
def test_a_read_at_a_graph_break_is_not_replayed(place):
    def branch(out):
        return out.sum() if out[0].tolist()[0] > -9 else out.mean()

    def define(bench):
        model, opt, loss = bench.model, bench.opt, torch.compile(branch, backend="eager")
        return lambda x: train_on(opt, loss(model(x)))

    assert (
        compare(place, define, warns="only on a GPU" if place == "cpu" else "reads a tensor on the host").replays == 0
    )


@on_real_devices
def test_an_operator_that_takes_functions_runs_eagerly_outside_inductor(place):
    def define(bench):
        model, opt = bench.model, bench.opt
        loss = torch.compile(lambda out: checkpoint(torch.sin, out, use_reentrant=False).sum(), backend="eager")
        return lambda x: train_on(opt, loss(model(x)) + torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)).sum())

    compare(place, define, warns="outside Inductor")


def test_torch_is_left_unwrapped_even_if_the_step_raises():
    from torch._inductor.output_code import CompiledFxGraph

    bench, original = Bench("cpu"), CompiledFxGraph.__call__
    step = fusestep.capture(bench.model, bench.opt)(whole_model(bench, torch.compile(backend="eager")))
    step(bench.x())
    with pytest.raises(RuntimeError):
        step(torch.ones(5, 2))
    assert CompiledFxGraph.__call__ is original and not torch._C._len_torch_function_stack()


@pytest.mark.gpu
def test_a_replay_is_one_graph_of_inductor_s_kernels():
    bench = Bench("cuda")
    repeat(bench, step := fusestep.capture(bench.model, bench.opt, strict=True)(whole_model(bench, torch.compile)))
    kernels = gpu_kernels(functools.partial(step, bench.x()))
    assert [name for name in kernels if name.startswith("triton_")] and "fusestep_update" in kernels
    with torch.profiler.profile() as profile:
        step(bench.x())
    assert [event.name for event in profile.events()].count("cudaGraphLaunch") == 1


@pytest.mark.gpu
def test_code_with_cuda_graphs_of_its_own_runs_as_it_is():
    def drive(bench, step):
        return [step(bench.x()).clone() for _ in range(6)]

    def define(bench):
        model, opt = torch.compile(bench.model, mode="reduce-overhead"), bench.opt
        return lambda x: opt.zero_grad() or train_on(opt, model(x).square().mean()).detach()

    compare("cuda", define, drive, warns="CUDA graphs of its own")


@pytest.mark.gpu
def test_compiled_code_that_draws_on_the_cpu_runs_between_the_graphs():
    def define(bench):
        model, opt = bench.model, bench.opt
        loss = torch.compile(lambda out: (out * torch.rand(())).square().mean())
        return lambda x: train_on(opt, loss(model(x)))

    assert compare("cuda", define).replays == 5


@pytest.mark.gpu
def test_flex_attention():
    from torch.nn.attention.flex_attention import flex_attention

    def define(bench):
        model, opt, attend = bench.model, bench.opt, torch.compile(flex_attention)

        def step(x):
            heads = model(x).view(1, 1, 128, 16)
            return train_on(opt, attend(heads, heads, heads).square().mean())

        return step

    drive = lambda bench, step: [step(bench.x(128)) for _ in range(6)]  # noqa: E731
    assert compare("cuda", define, drive, model=lambda: nn.Linear(6, 16)).replays == 3


COLLECTIVE = """
import torch, torch.distributed as dist, fusestep
from torch.distributed._functional_collectives import all_reduce

dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(4, 4, device="cuda")
opt = fusestep.SGD(model.parameters())
total = torch.compile(lambda loss: all_reduce(loss * 2, "sum", dist.group.WORLD) + 1, fullgraph=True)
step = fusestep.capture(model, opt)(lambda x: total(model(x).sum().detach()))
for _ in range(4):
    step(torch.ones(4, device="cuda"))
print(step.stats)
dist.destroy_process_group()
"""


@pytest.mark.gpu
def test_a_collective_inside_compiled_code_runs_eagerly():
    stats = python(COLLECTIVE)
    assert "replays=0" in stats and "it communicates with other processes" in stats


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("part", ["model", "blocks"])
def test_gpt2_under_autocast(part, checkpointing):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=2, n_head=2, use_cache=False)

    def define(bench):
        torch.compiler.reset()
        model, opt = bench.model, bench.opt
        if checkpointing:
            model.gradient_checkpointing_enable()
        for module in [model] if part == "model" else model.transformer.h:
            module.compile()

        def step(tokens):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens).loss
            return train_on(opt, loss)

        return step

    def drive(bench, step):  # no token comes twice, since Inductor adds up an embedding's gradient in any order
        return [step(torch.randperm(64, device="cuda")[None]) for _ in range(7)]

    assert compare("cuda", define, drive, model=lambda: transformers.GPT2LMHeadModel(config)).replays >= 3


@pytest.mark.gpu
def test_attention_dropout_checkpointed_inside_compiled_code():
    """For this, torch gives the forward and the backward graph a generator each."""

    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    def define(bench):
        torch.compiler.reset()
        model, opt = bench.model, bench.opt

        @torch.compile(fullgraph=True)
        def loss(x):
            return checkpoint(attend, model(x)[None, None].bfloat16(), use_reentrant=False).float().square().mean()

        return lambda x: train_on(opt, loss(x))

    assert compare("cuda", define, model=lambda: nn.Linear(6, 32)).replays == 5
