"""Rewires tiny models of other libraries, and checks that each is then right, or was refused and is unchanged."""

import ast
import copy
import logging
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from surveys import families, other_models
from torch import Tensor

import blocks
from blocks.rewiring.example import tensors_in

WORKS = "rewired"
SAME_START = 1e-3
"""How far a design may move the outputs of a pre-LN model, over their size."""


class Verdict(Exception):
    """Ends the checks of one model. The message is its outcome."""


@dataclass
class Subject:
    plain: Any
    inputs: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)
    """Those for `rewire`, with any that a refusal has asked for."""


def survey(names: Iterable[str]) -> dict[str, str]:
    """For each family of language models that shrinks: that it is rewired, why it is refused, or what is wrong."""
    with _silence():
        return {name: _outcome(_check_family, model) for name, model in families.those_that_shrink(names)}


def survey_others(names: Iterable[str]) -> dict[str, str]:
    """The same for the models in `other_models.MODELS`."""
    with _silence():
        return {name: _outcome(_check_other, name) for name in names}


@contextmanager
def _silence() -> Iterator[None]:
    """Hundreds of configs complain of their small sizes, and each folder would get its progress bars."""
    from transformers.utils import logging as bars

    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        if bars.is_progress_bar_enabled():
            undo.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
        yield


def _outcome(check: Callable[[Any], list[str]], given: Any) -> str:
    try:
        return "; ".join([WORKS, *check(given)])
    except Verdict as verdict:
        return str(verdict)


def _check_family(plain: Any) -> list[str]:
    if (padding := getattr(plain.get_input_embeddings(), "padding_idx", None)) is not None:
        plain.get_input_embeddings().weight.detach()[padding] = 0  # As in a trained model. Youtu's loader sets it so.
    ids = torch.randint(3, families.VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(0))
    subject = Subject(plain, {"input_ids": ids, "use_cache": False})
    decodes, trained = _decodes_from_its_cache(plain, ids), _trained(plain, subject.inputs)
    for ordering in "mhc", "attnres", "post":
        with _under(ordering):
            model = _rewired(subject, ordering)
            _check_use(subject, ordering, model, trained)
            _require(not decodes or _decodes_from_its_cache(model, ids), "its cache gives other logits")
    lacks = {"does not train": not trained, "does not decode from a cache": not decodes}
    return _hints(subject) + [f"the plain model {what} either" for what, holds in lacks.items() if holds]


def _check_other(name: str) -> list[str]:
    plain, inputs = other_models.tiny(name)
    subject, before, trained = (
        Subject(plain, inputs, {"example": inputs}),
        _outputs(plain, inputs),
        _trained(plain, inputs),
    )
    _require(bool(trained), "the plain model does not train")
    for ordering in "hc", "mhc":
        with _under(ordering):
            model = _rewired(subject, ordering)
            if other_models.MODELS[name].is_pre_ln:
                moved = _distance(_outputs(model, inputs), before)
                _require(moved < SAME_START, f"it starts {moved:.2g} from the plain model")
            _check_use(subject, ordering, model, trained)
    return _hints(subject)


@contextmanager
def _under(ordering: str) -> Iterator[None]:
    try:
        yield
    except Verdict as verdict:
        raise Verdict(str(verdict).replace(":", f" under {ordering}:", 1)) from None
    except Exception as error:  # A model's code may raise anything.
        raise Verdict(f"WRONG under {ordering}: {type(error).__name__}: {error}") from error


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise Verdict(f"WRONG: {otherwise}")


def _rewired(subject: Subject, ordering: str) -> Any:
    """A rewired copy. Where a refusal says what to pass, this does so, as a user would."""
    model = copy.deepcopy(subject.plain)
    try:
        return blocks.rewire(model, ordering, **subject.options)
    except ValueError as refusal:
        message = str(refusal)
    moved = _distance(_outputs(model, subject.inputs), _outputs(subject.plain, subject.inputs))
    _require(repr(model) == repr(subject.plain) and moved == 0, "it is refused, but changed")
    hint = re.search(r"pass (layers|final_norm)=(\[.*\]|'.*?')", message)
    if hint and hint[1] not in subject.options:
        subject.options[hint[1]] = ast.literal_eval(hint[2])
        return _rewired(subject, ordering)
    _require(message.startswith("Cannot rewire") and "the model raised" not in message, message)
    raise Verdict(f"refused: {message.partition(': ')[2].partition('. ')[0].rstrip('.')}")


def _hints(subject: Subject) -> list[str]:
    return [f"needs {option}=" for option in subject.options if option != "example"]


def _check_use(subject: Subject, ordering: str, model: Any, trained: set[str]) -> None:
    """Disturbs the new parameters, because a design would pass with a wrong wiring as it starts."""
    before, start = _outputs(subject.plain, subject.inputs), _outputs(model, subject.inputs)
    _require([own.shape for own in start] == [own.shape for own in before], "its outputs have other shapes")
    new = [name for name, _ in model.named_parameters() if ".rewiring." in name]
    for name in new:
        model.get_parameter(name).detach().add_(torch.randn_like(model.get_parameter(name)), alpha=0.1)
    outputs = _outputs(model, subject.inputs)
    _require(not new or _distance(outputs, start) > 0, "its new parameters have no effect")

    # A model may not use every block, as LLaVA does not use the last of its vision tower.
    used = {name for name in new if any(own.startswith(name.partition("rewiring.")[0]) for own in trained)}
    wanted = {name for name in trained if model.get_parameter(name).requires_grad} | used
    missing = wanted - _trained(model, subject.inputs)
    _require(not missing, f"{min(missing, default='')} gets no gradient")
    moved = _distance(_outputs(_reloaded(subject, ordering, model), subject.inputs), outputs)
    _require(moved < 1e-5, f"saved and loaded, it is off by {moved:.2g}")


def _reloaded(subject: Subject, ordering: str, model: Any) -> Any:
    if not hasattr(model, "save_pretrained"):
        _require_refusal(lambda: copy.deepcopy(subject.plain).load_state_dict(model.state_dict()))
        twin = _rewired(subject, ordering)
        twin.load_state_dict(model.state_dict())
        return twin
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        _require_refusal(lambda: type(subject.plain).from_pretrained(folder))
        return blocks.from_pretrained(type(subject.plain), folder)


def _require_refusal(load: Callable[[], Any]) -> None:
    try:
        load()
    except (ValueError, RuntimeError) as error:
        if not re.search("rewir|shape", str(error)):  # Then the load has failed for another reason.
            raise
    else:
        _require(False, "it loads as a plain model")


def _called(model: Any, inputs: dict[str, Any]) -> list[Tensor]:
    result = [model(**inputs)]
    if hasattr(model, "forward_intermediates"):  # timm
        result.append(model.forward_intermediates(**inputs))
    return tensors_in(result)


@torch.no_grad()
def _outputs(model: Any, inputs: dict[str, Any]) -> list[Tensor]:
    return _called(model, inputs)


def _distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """The largest norm of a difference, over the norm of the expected tensor."""
    pairs = zip(found, expected, strict=True)
    return torch.stack([(new - old).norm() / old.norm().clamp(min=1e-30) for new, old in pairs]).max().item()


def _trained(model: Any, inputs: dict[str, Any]) -> set[str]:
    """The parameters that get a finite gradient in training. Experts are left out, as few tokens do not reach all."""
    model = copy.deepcopy(model).train()
    try:
        torch.stack([output.logsumexp(-1).mean() for output in _called(model, inputs)]).sum().backward()
    except Exception:
        return set()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if "expert" not in name}
    return {name for name, gradient in gradients.items() if gradient is not None and gradient.isfinite().all()}


@torch.no_grad()
def _decodes_from_its_cache(model: Any, ids: Tensor) -> bool:
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "output_logits": True}
    try:
        generated = model.generate(ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, **options)
    except Exception:
        return False
    whole = model(input_ids=generated.sequences[:, :-1], use_cache=False).logits[:, -3:]
    return torch.allclose(torch.stack(generated.logits, 1), whole.float(), rtol=1e-3, atol=1e-3)
