"""Sends CPU tensors where the tensors of other devices go."""

import torch

from blocks.kernels import autograd, devices, operators

NO_RESULT = {"norm": None, "add_norm": (None, None), "backward": (None, None, None)}


def without_a_kernel(monkeypatch):
    monkeypatch.setattr(devices, "PACKAGES", {})
    as_in_a_new_process(monkeypatch)


def as_in_a_new_process(monkeypatch, registered=()):
    for module in devices, autograd:
        monkeypatch.setattr(module, "registered_on_cpu", set(registered))


def through_triton(monkeypatch):
    """The operators' CUDA kernels, in Triton's interpreter. Returns the list of launches."""
    from blocks.kernels import cuda

    prepare, prepared, launches = cuda.prepare, [], []

    def noting(name, *arguments):
        reason = "it is for CPUs only" if name == "norm_and_rstd" else prepare(name, *arguments)
        prepared[:] = [name] if reason is None else []
        return reason

    def rerouted(name):
        def call(*arguments):
            if not prepared:  # Only CPU tensors are tried before they are prepared for.
                return NO_RESULT[name]
            launches.append(prepared.pop())
            # Going straight to the CUDA key skips the step of the dispatcher that fills in lazy zeros.
            arguments = [a.clone() if torch.is_tensor(a) and a._is_zerotensor() else a for a in arguments]
            keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
            return getattr(torch.ops.addnorm, name).default.redispatch(keys, *arguments)

        return call

    monkeypatch.setattr(devices, "PACKAGES", {"cpu": ".cuda"})
    monkeypatch.setattr(devices, "failures", {})
    monkeypatch.setattr(cuda, "prepare", noting)
    for name in NO_RESULT:
        monkeypatch.setattr(operators, name, rerouted(name))
    as_in_a_new_process(monkeypatch, registered=NO_RESULT)
    round_bfloat16_to_nearest(monkeypatch)
    return launches


def round_bfloat16_to_nearest(monkeypatch):
    """The interpreter truncates where a GPU rounds. Correcting it lets the same tolerances hold for both."""
    from triton.language import bfloat16, float32
    from triton.runtime import interpreter

    original = interpreter._convert_float

    def convert(values, source, target, rounding):
        if (source, target) == (float32, bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (bfloat16, float32):
            return torch.tensor(values).view(torch.bfloat16).float().view(torch.uint32).numpy()
        return original(values, source, target, rounding)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
