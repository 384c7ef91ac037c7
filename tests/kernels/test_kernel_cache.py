"""The CPU kernels' cache on disk. Most tests put a function that compiles at once in the place of a kernel."""

import ctypes

import numba
import pytest
from helpers import finish, run_python, start_python

from blocks.kernels.cpu import compiler
from blocks.kernels.cpu.norm import passes

CHECK = """
import sys, torch, blocks
from helpers import inputs, oracle, with_gradients
torch.manual_seed(0)
for name in sys.argv[1:]:
    x, s, weight, bias = tensors = inputs(64, 600, dtype=getattr(torch, name))
    output = blocks.post_norm_residual(*tensors, backend="fused")
    upstream = torch.randn_like(output)
    found = output, *torch.autograd.grad(output, [x, weight, bias], upstream)
    z, weight, bias = wide = [tensor.detach().double().requires_grad_() for tensor in (x + s, weight, bias)]
    exact = oracle(z, 0, weight, bias)
    epsilons = 8 if name == "float32" else 1
    for value, truth in zip(found, [exact, *torch.autograd.grad(exact, wide, upstream.double())], strict=True):
        assert (value - truth).abs().max() <= epsilons * torch.finfo(value.dtype).eps * truth.abs().max()
"""


def storing(number):
    def store(out):
        out[0] = number

    return store


@pytest.fixture
def compile_and_call(tmp_path, monkeypatch, capsys):
    """Returns whether the function was saved to the cache, as it is after compiling."""

    def run(number):
        address = compiler.compiled(storing(number), f"store{number}", numba.types.CPointer(numba.int64))
        out = ctypes.c_int64()
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(ctypes.addressof(out))
        assert out.value == number
        return "data saved" in capsys.readouterr().out

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(numba.config, "DEBUG_CACHE", 1)
    return run


@pytest.mark.parametrize(
    "pattern, damage",
    [
        ("*store1*.nbi", lambda data: b""),
        ("*store1*.nbc", lambda data: data[: len(data) // 2]),
        ("*store1*.nbc", lambda data: data[:256] + bytes(256) + data[512:]),
        ("store1*.sha256", lambda data: b"\xff"),
    ],
    ids=["empty index", "cut code", "zeroed code", "checksum"],
)
def test_a_damaged_file_is_compiled_again_and_mended(compile_and_call, tmp_path, pattern, damage):
    assert [compile_and_call(number) for number in (1, 2, 1)] == [True, True, False]
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert [compile_and_call(number) for number in (1, 2, 1)] == [True, False, False]


def test_a_process_says_once_why_it_waits_and_only_if_it_compiles(compile_and_call, caplog):
    for numbers, lines in ((1, 2), 1), ((1, 2), 0):
        compiler._say_why_it_waits.cache_clear()
        caplog.clear()
        for number in numbers:
            compile_and_call(number)
        assert sum("is compiling its CPU kernels" in message for message in caplog.messages) == lines


def test_equal_names_of_dtypes_find_one_cached_kernel(compile_and_call, capsys):
    """The norms and the designs both ask for the kernel that adds up sums, and build its names in different ways."""
    for names, is_saved in (["float32"] * 3, True), ([f"float{bits}" for bits in [32] * 3], False):
        compiler.kernel_address.__wrapped__(passes.add_up, passes.AddUp, *names)
        assert ("data saved" in capsys.readouterr().out) == is_saved


def test_a_closure_that_differs_between_processes_finds_its_cached_kernel(compile_and_call, capsys):
    def store_with(salt):
        def store(out):
            out[0] = salt - salt

        return store

    for salt, is_saved in (1, True), (2, False):
        compiler.compiled(store_with(salt), "salted", numba.types.CPointer(numba.int64))
        assert ("data saved" in capsys.readouterr().out) == is_saved


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_gives_the_same_bits(tmp_path):
    code = """
    import torch, blocks
    from helpers import disturb
    torch.manual_seed(0)
    stack = disturb(blocks.TransformerStack(20, 2, 1, "pre", activation="swiglu"))  # A norm's kernels, and a step's.
    x = torch.randn(2, 9, 20, requires_grad=True)
    y = stack(x)
    print("bits", y.tolist(), torch.autograd.grad(y.sin().sum(), x)[0].tolist())
    """
    cold, warm = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1") for _ in range(2))
    assert "data saved" in cold
    assert "data saved" not in warm
    assert cold.partition("bits ")[2].splitlines()[0] == warm.partition("bits ")[2].splitlines()[0]


def test_without_a_writable_cache(compile_and_call, tmp_path, monkeypatch):
    # Root can write anywhere, so the only permitted folder is put below a file.
    (tmp_path / "file").touch()
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    assert not compile_and_call(1)


@pytest.mark.parametrize("file, caches", [("cpu/simd/rows.py", 2), ("step_operators.py", 2), ("choice.py", 1)])
def test_only_an_edit_to_what_the_kernels_are_made_of_makes_a_new_cache(tmp_path, monkeypatch, file, caches):
    (tmp_path / "cpu/simd").mkdir(parents=True)
    monkeypatch.setattr(compiler, "__file__", str(tmp_path / "cpu/compiler.py"))
    fingerprints = set()
    for source in "a = 1", "a = 2":
        (tmp_path / file).write_text(source)
        fingerprints.add(compiler._fingerprint.__wrapped__())
    assert len(fingerprints) == caches


@pytest.mark.slow
def test_a_cold_start_from_threads_at_once_a_fork_among_them_and_calls_at_exit(tmp_path):
    code = """
    import atexit, os, threading, time
    atexit.register(lambda: call("exit"))  # So it runs after PyTorch's own handlers.
    import torch, blocks
    torch.set_num_threads(1)
    def call(who):
        y = blocks.layer_norm(torch.tensor([1.0, 3.0]), None, None, backend="fused")
        # Rounded in Python: a fork while another thread is inside `Tensor.round` can hang the child there.
        os.write(1, f"{who} {[round(value, 0) for value in y.tolist()]}\\n".encode())
    threads = [threading.Thread(target=call, args=["thread"]) for _ in range(3)]
    for thread in threads:
        thread.start()
    time.sleep(1)
    if not os.fork():
        call("child")
        os._exit(0)
    assert os.wait()[1] == 0
    """
    lines = run_python(code, NUMBA_CACHE_DIR=str(tmp_path), PYTHONWARNINGS="ignore::DeprecationWarning").splitlines()
    assert lines.pop(0).startswith("addnorm is compiling")
    assert sorted(lines) == [f"{who} [-1.0, 1.0]" for who in ("child", "exit", "thread", "thread", "thread")]


@pytest.mark.rare
def test_processes_share_one_cold_cache(tmp_path):
    orders = [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")]
    for process in [start_python(CHECK, *order, NUMBA_CACHE_DIR=str(tmp_path)) for order in orders]:
        finish(process)
    log = run_python(CHECK, "float16", "bfloat16", "float32", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log
