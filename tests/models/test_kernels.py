"""The C kernels against torch's own operations."""

import copy
import logging
import os
import shlex
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import ALICE, metrics, python, randomise, tiny_settings, train_tiny

import shoestring
from shoestring.distributed.device import Hardware
from shoestring.kernels import build as library
from shoestring.kernels.attention import Heads, fused_attention
from shoestring.kernels.branch import enter_branch, leave_branch
from shoestring.kernels.dropout import hashed_dropout
from shoestring.kernels.elementwise import GATES, Gate, Norm, softmax_errors
from shoestring.kernels.head import cross_entropy, softmax_sums
from shoestring.kernels.optimizers import orthogonalised
from shoestring.models.init import init_model
from shoestring.models.layers import ACTIVATIONS
from shoestring.models.pointer import PointerWeights
from shoestring.optim.muon import _ROUNDS, orthogonalise

needs_compiler = pytest.mark.skipif(not library.available(torch.float32), reason="no C compiler")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}


@pytest.fixture(params=[1, 3], ids="{} threads".format)
def threads(request):
    torch.manual_seed(0)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.fixture
def rebuilt():
    library._library.cache_clear()
    yield
    library._library.cache_clear()


@pytest.fixture
def compiler(monkeypatch, rebuilt):
    """Sets one that runs a line of shell first, and is quick since it does not optimise."""
    real = os.environ.get("CC") or "cc"

    def choose(first=":"):
        monkeypatch.setenv("CC", shlex.join(["sh", "-c", f'{first}; exec {real} "$@" -O0', "cc"]))

    choose()
    return choose


@contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def assert_near(found, exact, dtype):
    for actual, expected in zip(found, exact, strict=True):
        assert (actual - expected).abs().max() <= TOLERANCES[dtype] * expected.abs().max()


def assert_agree(fused, plain, *inputs, dtype=None):
    """In value and gradients, where `plain` works in float64."""
    results = []
    for function, tensors in [(fused, inputs), (plain, [x.double() for x in inputs])]:
        leaves = [x.clone().requires_grad_() for x in tensors]
        y = function(*leaves)
        outer = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        results.append([y, *torch.autograd.grad(y, leaves, outer.to(y.dtype))])
    assert_near(*results, dtype or inputs[0].dtype)


def torch_attention(queries, keys, values, heads, **options):
    parts = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (queries, keys, values))
    return F.scaled_dot_product_attention(*parts, **options).transpose(1, 2).flatten(2)


@needs_compiler
@pytest.mark.parametrize("width", [1, 7, 96])
def test_the_norm(width, threads):
    assert_agree(
        lambda x, weight: Norm.apply(x, weight, 0.1),
        lambda x, weight: F.rms_norm(x, [width], weight, 0.1),
        torch.randn(5, 3, width).transpose(0, 1),
        torch.randn(width),
    )


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("scale", [1, 100])
@pytest.mark.parametrize("name", GATES)
def test_the_gates(name, scale, dtype, threads):
    assert_agree(
        lambda x: Gate.apply(x, name),
        lambda x: ACTIVATIONS[name](x[..., :37]) * x[..., 37:],
        (torch.randn(4, 5, 74) * scale).to(dtype),
    )


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_softmax_is_exact_even_for_a_hopeless_target(dtype, threads):
    logits, bias, targets = torch.randn(9, 75).to(dtype), torch.randn(75), torch.arange(9) * 8
    logits[0, 0] = -300
    exact = (logits.double() + bias).requires_grad_()
    expected = F.cross_entropy(exact, targets, reduction="none")
    losses, errors = softmax_errors(logits, bias, targets)
    torch.testing.assert_close(losses, expected.float())
    gradient = torch.autograd.grad(expected.sum(), exact)[0]
    torch.testing.assert_close(errors.double(), gradient, atol=TOLERANCES[dtype] / 4, rtol=0)
    with pytest.raises(IndexError):
        softmax_errors(logits, bias, targets + 11)


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm, None])
@pytest.mark.parametrize(("tokens", "width", "gate"), [(1, 3, None), (131, 37, "gelu")])
def test_both_ends_of_a_branch(tokens, width, gate, norm, dtype, threads):
    def fused(x, up, down, scale):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            inner, x = enter_branch(x, up, scale if norm else None, 0.1, norm is F.layer_norm)
        assert inner.dtype == dtype
        return leave_branch(inner, down, gate, x) + scale

    def plain(x, up, down, scale):
        inner = (norm(x, [width], scale, eps=0.1) if norm else x) @ up.T
        return x + (F.gelu(inner[..., :53]) * inner[..., 53:] if gate else inner) @ down.T + scale

    shapes = (3, tokens, width), (106 if gate else 53, width), (width, 53), (width,)
    assert_agree(fused, plain, *(torch.randn(shape) / 3 + 0.1 for shape in shapes), dtype=dtype)


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_branch_drops_what_dropout_alone_does(dtype, threads):
    def fused(x, weight, residual):
        torch.manual_seed(1)
        return leave_branch(x.to(dtype), weight, None, residual, dropout=0.3)

    def plain(x, weight, residual):
        torch.manual_seed(1)
        return hashed_dropout(x @ weight.T, 0.3, residual)  # in float64, NumPy makes the mask

    shapes = (3, 131, 53), (37, 53), (3, 131, 37)
    assert_agree(fused, plain, *map(torch.randn, shapes), dtype=dtype)


@needs_compiler
def test_sums_repeat_bit_for_bit_whichever_threads_take_the_parts(monkeypatch):
    monkeypatch.setattr(library, "_MOST_PARTS", 4)  # for any count of threads from 2 to 4
    settings = tiny_settings(**{"model.dropout": 0.1})
    model, ids = randomise(init_model(settings.architecture())), torch.randint(512, (16, 32))
    gradients = []
    for count in (2, 3, 4, 4):
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        torch.manual_seed(0)
        loss = model.train()(ids).square().mean()
        found = torch.autograd.grad(loss, [*model.parameters()])
        gradients.append(torch.cat([each.flatten() for each in found]))
    assert all(torch.equal(each, gradients[0]) for each in gradients)


@pytest.mark.parametrize("threads", [3], indirect=True)
def test_torch_gets_no_more_threads_than_a_quota_has_cores(threads, monkeypatch):
    monkeypatch.setattr("shoestring.utils.global_state.usable_cores", lambda: 2)
    assert "3 threads" in str(Hardware.choose(tiny_settings()))  # OMP_NUM_THREADS is set
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert "2 threads" in str(Hardware.choose(tiny_settings()))


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("copied", [None, torch.linspace(0, 0.1, 415)])
def test_the_head(copied, dtype, threads):
    hidden, head, bias = inputs = [torch.randn(n) / 2 for n in [(415, 19), (151, 19), (151,)]]
    targets, exact = torch.randint(151, (415,)), [x.double().requires_grad_() for x in inputs]
    logits = F.linear(*exact)
    own = logits.softmax(dim=1)[range(415), targets]
    losses = -(own if copied is None else own + copied).log()
    found = cross_entropy(hidden, head, bias, targets, copied, dtype, True)
    assert_near(found, [losses, *torch.autograd.grad(losses.sum(), exact)], dtype)
    wanted, most, total = softmax_sums(hidden, head, bias, targets)
    assert_near([most, (wanted - most).exp() / total], [logits.amax(dim=1), own], torch.float32)
    with pytest.raises(IndexError):
        softmax_sums(hidden, head, bias, targets + 151)


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "width"), [(2, 16), (7, 5), (31, 48), (64, 64), (99, 80)])
def test_self_attention(length, width, causal, dtype, threads):
    assert_agree(
        lambda x: fused_attention(Heads(2, width, causal), x),
        lambda x: torch_attention(*x.chunk(3, dim=-1), 2, is_causal=causal),
        torch.randn(3, length, 6 * width).to(dtype),
    )


@needs_compiler
@pytest.mark.parametrize("bias_shape", [(1, 2, 13, 41), (3, 1, 1, 41), (3, 2, 13, 41), (13, 41)])
def test_cross_attention_with_a_learned_bias(bias_shape, threads):
    bias = torch.randn(bias_shape)
    bias[..., 30:] = -torch.inf
    assert_agree(
        lambda x, source, bias: fused_attention(Heads(2, 16), x, source, bias),
        lambda x, source, bias: torch_attention(x, *source.chunk(2, dim=-1), 2, attn_mask=bias),
        torch.randn(3, 13, 32),
        torch.randn(3, 41, 64),
        bias,
    )


def check_the_products(dtype):
    test_self_attention(45, 48, True, dtype, None)
    test_both_ends_of_a_branch(131, 37, "gelu", F.rms_norm, dtype, None)
    test_the_head(None, dtype, None)


@needs_compiler
@pytest.mark.parametrize("threads", [3], indirect=True)
def test_a_plain_processor_and_a_compiler_without_openmp(monkeypatch, compiler, threads):
    compiler('case "$*" in *"-fopenmp "*) exit 1;; esac')
    monkeypatch.setattr(library, "_choose_processor_flags", lambda _: "")
    check_the_products(torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_clang(dtype, monkeypatch, rebuilt, threads):
    monkeypatch.setenv("CC", "clang")
    check_the_products(dtype)


def emulated(name, dtype, *job):
    """As `library.call`, through a file."""
    tensors = [each[0] for each in job if isinstance(each, tuple) and each[0] is not None]
    arrays = {x.data_ptr(): x.detach().view(-1).view(torch.uint8).numpy() for x in tensors}
    memory, offsets = bytearray(1024), {}
    for address, array in arrays.items():
        offsets[address] = len(memory)
        memory += array.tobytes() + bytes(-len(array) % 64)
    for place, field in enumerate(job):
        if isinstance(field, tuple):
            field = 0 if field[0] is None else offsets[field[0].data_ptr()]
            struct.pack_into("q", memory, 512 + 8 * place, field)
        struct.pack_into("d" if isinstance(field, float) else "q", memory, 8 * place, field)
    Path("job").write_bytes(memory)
    run = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "run", f"./{dtype}.so", name, "job"]
    subprocess.run(run, check=True)
    for address, array in arrays.items():
        array[:] = np.fromfile("job", np.uint8, len(array), offset=offsets[address])


@pytest.mark.slow
@pytest.mark.parametrize("threads", [3], indirect=True)
@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang --target=aarch64-linux-gnu"])
def test_arm_under_emulation(compiler, monkeypatch, threads):
    """Debian's packages: gcc-aarch64-linux-gnu, clang and qemu-user."""
    driver = Path(__file__).with_name("run_kernel.c")
    subprocess.run([*compiler.split(), driver, "-o", "run"], check=True)
    for binding in ("attention", "branch", "head"):
        monkeypatch.setattr(f"shoestring.kernels.{binding}.call", emulated)
    for dtype, element in library._ELEMENTS.items():
        words = f"{compiler} {library._FLAGS} -fopenmp-simd {element} -o {dtype}.so".split()
        subprocess.run([*words, *library._HERE.glob("*.c"), "-lm"], check=True)
        check_the_products(dtype)


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(3, 37, 70), (2, 70, 37)])
def test_muons_iteration(shape, dtype, threads):
    x, turn = torch.randn(shape), (lambda x: x.mT) if shape[1] > shape[2] else (lambda x: x)
    found, exact = orthogonalised(x, _ROUNDS[3], dtype), turn(orthogonalise(turn(x.double()), 3))
    assert (found - exact).norm() < 3 * TOLERANCES[dtype] * exact.norm()


@needs_compiler
@pytest.mark.parametrize("scale", [1, 12])
def test_the_pointer(scale, threads):
    ids, targets = torch.randint(5, (4, 37)), torch.randint(5, (4 * 37,))

    def sums(places):
        def log_sums(*vectors):
            copied, log_total = PointerWeights(*vectors, ids, places).sums(targets)
            return copied.log1p() + 2 * log_total

        return log_sums

    vectors = scale * torch.randn(4, 37, 9), torch.randn(4, 37, 9)
    assert_agree(sums(None), sums(torch.arange(4 * 37)), *vectors)


@needs_compiler
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_nan_gets_through(dtype):
    x = torch.zeros(1, 4, 48, dtype=dtype)
    x[0, 0, 0] = torch.nan
    assert fused_attention(Heads(1, 16), x).isnan().any()
    assert all(Gate.apply(x, name).isnan().any() for name in GATES)
    assert softmax_errors(x[0], None, torch.ones(4).long())[0][0].isnan()


@needs_compiler
@pytest.mark.parametrize("design", ["qwen3", "stablelm", "modernbert", "bert", "t5"])
def test_a_model_has_the_same_gradients_without_them(design, threads, monkeypatch):
    model = randomise(init_model(tiny_settings(**{"model.design": design}).architecture()))
    ids, mask = torch.randint(512, (3, 23)), torch.arange(23) < torch.tensor([[23], [9], [14]])
    results = []
    for each, setting in [(model, "1"), (copy.deepcopy(model), "0")]:
        monkeypatch.setenv("SHOESTRING_KERNELS", setting)
        logits = each(ids, mask, decoder_ids=ids[:, :7] if design == "t5" else None)
        logits.logsumexp(dim=-1).mean().backward()
        results.append(torch.cat([weight.grad.flatten() for weight in each.parameters()]))
    assert not torch.equal(*results)
    torch.testing.assert_close(*results, atol=2e-5, rtol=1e-3)


def test_a_machine_without_a_compiler_trains_and_says_so(corpus, monkeypatch, rebuilt, caplog):
    expected = train_tiny(corpus, out="usual").summary["valid"]["loss"]
    library._library.cache_clear()
    monkeypatch.setenv("CC", "no-such-compiler")
    library._say_once.cache_clear()
    with caplog.at_level(logging.INFO, "shoestring"):
        assert not any(map(library.available, TOLERANCES))
    assert caplog.text.count("C compiler") == 1
    assert train_tiny(corpus).summary["valid"]["loss"] == pytest.approx(expected, abs=1e-3)


@needs_compiler
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("recipe", shoestring.recipes())
def test_every_recipe_trains_and_scores_alike_without_them(recipe, precision, corpus, monkeypatch):
    settings, results = {"precision": precision, "eval.max_examples": 16}, []
    for kernels in "10":
        monkeypatch.setenv("SHOESTRING_KERNELS", kernels)
        run = train_tiny(corpus, "4steps", kernels, settings, recipe=recipe)
        seen = [line[key] for line in metrics(kernels) for key in ("loss", "gradient_norm")]
        results.append([*seen, run.summary["valid"]["loss"]])
    assert results[0] == pytest.approx(results[1], rel=1e-4 if precision == "fp32" else 3e-2)


@pytest.mark.parametrize("recipe", ["gpt-max", "encoder", "seq2seq"])
def test_the_callers_default_dtype_changes_nothing(recipe, corpus):
    Path("short.txt").write_text(ALICE[:3000], encoding="utf-8")
    prompt = {"encoder": "said the [MASK]", "seq2seq": "said the <extra_id_0>"}.get(recipe, "said")
    results = []
    for out, dtype in enumerate([torch.float32, torch.float64, torch.bfloat16]):
        with default_dtype(dtype):
            run = train_tiny(corpus, "3steps", str(out), recipe=recipe)
            loss = shoestring.evaluate(run, "short.txt")["loss"]
            text = shoestring.generate(run, prompt, max_tokens=5)
            assert torch.get_default_dtype() == dtype
        results.append((run.summary["weights_sha256"], loss, text))
        assert results[-1] == results[0]


@needs_compiler
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_buffers_for_c_do_not_follow_the_default_dtype(dtype):
    x, bias, targets = torch.randn(2, 40, 48), torch.randn(48), torch.arange(40)

    def results():
        errors = softmax_errors(x[0].clone(), None, targets)
        return [
            softmax_sums(x[0], x[1], bias[:40], targets),
            *errors,
            fused_attention(Heads(1, 16), x),
        ]

    expected = results()
    with default_dtype(dtype):
        torch.testing.assert_close(results(), expected, atol=0, rtol=0)


ROWS, QKV, ANGLES = torch.ones(4, 32), torch.ones(2, 5, 48), (torch.ones(5, 8),) * 2
UNFIT = {
    "norm of bfloat16": lambda: Norm.apply(ROWS.bfloat16(), ROWS[0], 0.1),
    "norm weight of float64": lambda: Norm.apply(ROWS, ROWS[0].double(), 0.1),
    "norm weight too short": lambda: Norm.apply(ROWS, ROWS[0, :16], 0.1),
    "gate of odd width": lambda: Gate.apply(ROWS[:, :31], "silu"),
    "gate of float64": lambda: Gate.apply(ROWS.double(), "silu"),
    "logits transposed": lambda: softmax_errors(ROWS.T, None, torch.ones(32)),
    "head of another width": lambda: softmax_sums(ROWS, ROWS.T, None, torch.ones(4)),
    "logit bias too short": lambda: softmax_sums(ROWS, ROWS, torch.ones(3), torch.ones(4)),
    "head elsewhere": lambda: softmax_sums(ROWS, ROWS.to("meta"), None, torch.ones(4)),
    "weight of another width": lambda: enter_branch(ROWS, ROWS.T.clone(), None, 0, False),
    "residual too small": lambda: leave_branch(ROWS, ROWS, None, ROWS[:3, :4]),
    "too few targets": lambda: softmax_errors(ROWS.clone(), None, torch.arange(3)),
    "too many heads": lambda: fused_attention(Heads(2, 16), QKV),
    "too few angles": lambda: fused_attention(Heads(1, 16, angles=ANGLES), QKV.repeat(1, 2, 1)),
    "norm too short": lambda: fused_attention(Heads(1, 16), QKV, key_norm=torch.ones(8)),
    "bias too short": lambda: fused_attention(Heads(1, 16), QKV, bias=torch.ones(5, 4)),
    "source too small": lambda: fused_attention(Heads(1, 16), QKV[..., :16], QKV[:1, :, :32]),
    "source of float64": lambda: fused_attention(
        Heads(1, 16), QKV[..., :16], QKV[..., :32].double()
    ),
    "causal with few keys": lambda: fused_attention(
        Heads(1, 16, True), QKV[..., :16], QKV[:, :2, :32]
    ),
}


@needs_compiler
@pytest.mark.parametrize("case", UNFIT)
def test_c_is_not_given_a_tensor_of_another_type_layout_or_size(case):
    with pytest.raises((TypeError, ValueError), match=r"kernel|attention needs"):
        UNFIT[case]()


_USE = (
    "import torch; from shoestring.kernels.elementwise import Norm;"
    "print(Norm.apply(torch.ones(3), torch.ones(3), 0.0).sum().item())"
)


@needs_compiler
@pytest.mark.parametrize("damage", ["cut short", "zeroed"])
def test_a_damaged_library_is_built_again(damage, tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.available(torch.float32)
    (path,) = tmp_path.rglob("*.so")
    whole = path.read_bytes()
    path.unlink()  # this process has the file mapped
    path.write_bytes(whole[:5000].ljust(len(whole) if damage == "zeroed" else 0, b"\0"))
    result = python("-c", _USE)
    assert (result.returncode, result.stdout) == (0, "3.0\n")
    assert f"{path} is damaged" in result.stderr
    assert [each.read_bytes() for each in tmp_path.rglob("*.so")] == [whole]


@needs_compiler
def test_a_sound_library_is_not_built_again(tmp_path, monkeypatch, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert library.available(torch.float32)
    library._library.cache_clear()
    monkeypatch.setenv("PATH", "")
    assert library.available(torch.float32)


@needs_compiler
def test_a_cache_that_cannot_be_made_is_no_obstacle(corpus, monkeypatch, compiler):
    monkeypatch.setenv("XDG_CACHE_HOME", str(corpus))  # no folder can be made inside a file
    assert library.available(torch.float32)


@needs_compiler
def test_a_full_cache_is_no_obstacle(tmp_path, monkeypatch, compiler):
    """A limit on the size of files makes the compiler's writes to the cache fail."""
    cache = tmp_path / "cache"
    compiler(f'case "$*" in *{cache}*) ulimit -f 1;; esac')
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert library.available(torch.float32)
    assert [path.name for path in cache.rglob("*")] == ["shoestring", "kernels"]
