import copy
import pickle

import pytest
import torch
from blocks.experiments.benchmark.model_costs import saved_bytes
from helpers import DTYPES, dtype_under_cuda_autocast, every_dtype, randomize, runs_on_the_kernel, with_gradients
from surveys.counting import Count
from torch import nn
from torch.testing import assert_close

import blocks


def homemade(forward):
    """A model's own norm, under a name that does not say what it is."""
    module = type("Scale", (nn.Module,), {"forward": forward})()
    module.weight, module.variance_epsilon = nn.Parameter(torch.randn(8)), 1e-6
    return module


def unit(module, x, axis=-1):
    return (x.float() * (x.float().square().mean(axis, keepdim=True) + module.variance_epsilon).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.weight * unit(m, x),
        lambda m, x: (m.weight * unit(m, x.float())).to(x.dtype),
        lambda m, x: m.weight * unit(m, x).to(m.weight.dtype),
    ],
    ids=["llama", "olmo", "t5"],
)
def test_a_models_own_rms_norm_is_recognised_and_keeps_its_dtypes(forward):
    original = homemade(forward)
    state = torch.get_rng_state()
    converted = blocks.convert(copy.deepcopy(original))
    assert torch.equal(state, torch.get_rng_state())
    assert isinstance(converted, blocks.RMSNorm)
    assert converted.eps == converted.variance_epsilon == 1e-6
    x = torch.randn(3, 8) * 1e-3
    assert_close(pickle.loads(pickle.dumps(converted))(x), original(x))
    for tokens, weight in (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16):
        assert_close(converted.to(weight)(x.to(tokens)), original.to(weight)(x.to(tokens)), rtol=0.02, atol=0)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class CallsSuper(nn.RMSNorm):
    def forward(self, x):
        return super().forward(x)


class Llama(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.randn(width)), 1e-6

    def forward(self, hidden_states):
        return self.weight * unit(self, hidden_states)

    def reset_parameters(self):
        nn.init.constant_(self.weight, 0.5)

    def _load_from_state_dict(self, state, prefix, *rest):
        if prefix + "scale" in state:
            state[prefix + "weight"] = state.pop(prefix + "scale")
        super()._load_from_state_dict(state, prefix, *rest)

    def gain(self):
        return self.weight


class Gemma(Llama):
    def forward(self, x):
        return ((1 + self.weight.float()) * unit(self, x.float())).to(x.dtype)


class Cohere(Llama):
    def forward(self, x):
        return (self.weight * unit(self, x.float() - x.float().mean(-1, keepdim=True))).to(x.dtype)


class Images(Llama):
    def forward(self, x):
        return self.weight.view(-1, 1, 1) * unit(self, x, 1)


class OlmoNorm(nn.Module):
    normalized_shape = (8,)

    def forward(self, x):
        return nn.functional.layer_norm(x.float(), self.normalized_shape, eps=1e-5).to(x.dtype)


KINDS = {
    "layer": lambda: randomize(nn.LayerNorm(8)),
    "rms": lambda: randomize(nn.RMSNorm(8)),
    "bare rms": lambda: nn.RMSNorm(8, elementwise_affine=False),
    "llama": Llama,
    "gemma": Gemma,
    "cohere": Cohere,
    "olmo": OlmoNorm,
    "images": Images,
    "subclass": lambda: randomize(ChannelsFirst(8)),
    "rms subclass": lambda: randomize(CallsSuper(8)),
}


@pytest.fixture(params=KINDS)
def pair(request):
    """A norm, and a converted copy."""
    original = KINDS[request.param]()
    return original, blocks.convert(copy.deepcopy(original))


def tokens():
    return torch.randn(2, 8, 3, 8, requires_grad=True)


def assert_same(converted, original):
    x, names = tokens(), dict(original.named_parameters())
    found, expected = (with_gradients(norm(x), [x, *map(norm.get_parameter, names)]) for norm in (converted, original))
    assert_close(found, expected)


def test_each_formula_runs_on_the_kernel_and_stays_what_it_was(pair):
    original, converted = pair
    assert_same(converted, original)
    assert runs_on_the_kernel(converted, tokens())
    assert not runs_on_the_kernel(original, tokens())
    assert isinstance(converted, type(original))
    assert repr(converted) == repr(original)
    assert isinstance(converted, nn.LayerNorm) == isinstance(original, nn.LayerNorm)
    assert isinstance(converted, nn.RMSNorm) == (type(original) in (nn.RMSNorm, CallsSuper, Llama))


def test_copies_stay_converted_and_revert_leaves_no_trace(pair):
    original, converted = pair
    for twin in copy.deepcopy(converted), pickle.loads(pickle.dumps(converted)):
        assert type(twin) is type(converted)
        assert_same(twin, original)
        assert type(blocks.revert(twin)) is type(original)
        assert vars(twin).keys() == vars(original).keys()
        assert_same(twin, original)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@every_dtype
@pytest.mark.parametrize("weights", DTYPES, ids=str)
def test_every_mix_of_dtypes_that_a_class_takes(pair, dtype, weights):
    original, converted = (norm.to(weights) for norm in pair)
    x = tokens().to(dtype)
    try:
        expected = original(x)
    except RuntimeError:
        assert converted(x).dtype == dtype
    else:
        assert_close(converted(x), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_gpus_autocast_gives_the_same_dtype(pair, dtype):
    found, expected = (dtype_under_cuda_autocast(norm, (2, 8, 3, 8), dtype) for norm in pair[::-1])
    assert found == expected


def test_our_own_modules_keep_their_rule_for_dtypes():
    assert dtype_under_cuda_autocast(nn.LayerNorm(8), (2, 8), torch.bfloat16) == torch.float32
    assert dtype_under_cuda_autocast(blocks.LayerNorm(8), (2, 8), torch.bfloat16) == torch.bfloat16
    with pytest.raises(TypeError, match="one half type"):
        blocks.convert(blocks.RMSNorm(8, dtype=torch.float16))(torch.randn(8).bfloat16())


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rms", "llama", "gemma", "cohere", "olmo"])
@pytest.mark.parametrize("frozen_input", [False, True])
def test_a_stream_changed_in_place_trains_and_keeps_less(kind, frozen_input):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = KINDS[kind](), nn.Linear(8, 8)

        def forward(self, x):
            h = x.clone()
            for _ in range(3):
                h += self.linear(self.norm(h))
            return h

    original, x = Model().bfloat16(), torch.randn(5, 8).bfloat16().requires_grad_(not frozen_input)
    converted = blocks.convert(copy.deepcopy(original))
    found, expected = (with_gradients(model(x), list(model.parameters())) for model in (converted, original))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).abs().max() < 0.05 * other.abs().max()
    assert saved_bytes(converted, x) < saved_bytes(original, x)


def test_a_class_keeps_its_methods_and_its_keyword():
    original = Llama()
    norm, x = blocks.convert(copy.deepcopy(original)), tokens()
    assert_close([norm(hidden_states=x), norm(x=x)], [original(x)] * 2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'gate'"):
        norm(x, gate=x)
    norm.reset_parameters()
    assert_close(norm.gain(), torch.full((8,), 0.5))
    norm.load_state_dict({"scale": torch.full((8,), 2.0)})
    assert_close(norm.gain(), torch.full((8,), 2.0))
    assert type(type(norm)(4)) is Llama


@pytest.mark.parametrize("name", ["eps", "variance_epsilon"])
def test_eps_can_be_changed_under_either_name(name):
    original = Llama()
    norm = blocks.convert(copy.deepcopy(original))
    original.variance_epsilon = 3.0
    setattr(norm, name, 3.0)
    assert_same(norm, original)
    assert_same(blocks.revert(norm), original)


def test_an_attribute_of_the_class_is_not_taken_over():
    norm = Llama()
    norm.backend = "triton"
    assert runs_on_the_kernel(blocks.convert(norm, backend="fused"), tokens())
    assert norm.backend == blocks.revert(norm).backend == "triton"


@pytest.mark.parametrize("axes", [(0, 0), (1, 2), (1, 3)], ids=str)
def test_the_result_lies_in_memory_as_before(pair, axes):
    original, converted = pair
    x = tokens().transpose(*axes).contiguous().transpose(*axes)
    assert converted(x).stride() == original(x).stride()
    assert_close(converted(x), original(x))


def test_a_class_that_chooses_its_axis_by_rank_still_does():
    original = homemade(lambda m, x: Images.forward(m, x) if x.dim() == 4 else Llama.forward(m, x))
    converted = blocks.convert(copy.deepcopy(original))
    for x in torch.randn(2, 8, 8), torch.randn(2, 8, 8, 8):
        assert_close(converted(x), original(x))


def test_a_class_without_a_public_name_is_stored_as_what_it_computes():
    original = homemade(Llama.forward)
    loaded = pickle.loads(pickle.dumps(blocks.convert(copy.deepcopy(original))))
    assert_same(loaded, original)
    assert repr(loaded) == "RMSNorm()"
    assert type(blocks.revert(loaded)) is nn.RMSNorm
    assert_same(loaded, original)


@pytest.mark.slow
def test_tracers_and_the_compiler_follow_a_converted_norm(pair):
    original, converted = (nn.Sequential(norm) for norm in pair)
    x = tokens().transpose(1, 3)
    torch.compiler.reset()
    assert_close(torch.compile(converted, fullgraph=True, dynamic=True, backend="eager")(x), original(x))
    assert_same(pickle.loads(pickle.dumps(torch.fx.symbolic_trace(converted))), original)
    assert_close(torch.export.export(converted, (x,)).module()(x), original(x))
    assert_close(torch.func.vmap(converted)(x[None])[0], original(x))


def recording(module, x):
    module.seen.append(x)
    return Llama.forward(module, x)


def in_groups(module, x):
    return unit(module, x.unflatten(-1, (-1, min(x.shape[-1], 8)))).flatten(-2)


def with_attributes(module, **attributes):
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


LOOK_ALIKES = {
    "gate": lambda: homemade(lambda m, x, gate=None: m.weight * unit(m, x if gate is None else x * gate)),
    "eps outside": lambda: homemade(lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)),
    "detached": lambda: homemade(lambda m, x: m.weight * x / (x.detach().square().mean(-1, True) + 1e-6).sqrt()),
    "dropout": lambda: homemade(lambda m, x: nn.functional.dropout(m.weight * unit(m, x), 0.5, m.training)),
    "unbiased": lambda: homemade(
        lambda m, x: m.weight * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-6).sqrt()
    ),
    "2 + weight": lambda: homemade(lambda m, x: (2 + m.weight) * unit(m, x)),
    "broadcast": lambda: with_attributes(homemade(Llama.forward), weight=nn.Parameter(torch.ones(1, 1, 8))),
    "one gain": lambda: with_attributes(homemade(Llama.forward), weight=nn.Parameter(torch.ones(1))),
    "clamps": lambda: homemade(lambda m, x: Llama.forward(m, x.clamp(-1e4, 1e4))),
    "half eps": lambda: homemade(lambda m, x: Llama.forward(m, x) if x.dtype == torch.float32 else m.weight * x),
    "hides NaN": lambda: homemade(lambda m, x: Llama.forward(m, x.nan_to_num())),
    "groups": lambda: with_attributes(homemade(in_groups), weight=None),
    "records": lambda: with_attributes(homemade(recording), seen=[]),
    "buffer": lambda: with_attributes(homemade(Llama.forward), scale=nn.Buffer(torch.ones(8))),
    "subclass": lambda: type("Doubled", (nn.LayerNorm,), {"forward": lambda m, x: 2 * nn.LayerNorm.forward(m, x)})(8),
    "adaptive": lambda: with_attributes(type("AdaptiveNorm", (nn.Module,), {})(), linear=nn.Linear(8, 8)),
    "eps 0": lambda: nn.LayerNorm(8, eps=0),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone_and_logged(name, caplog):
    model = nn.ModuleDict({"odd": LOOK_ALIKES[name]()})
    kind = type(model.odd)
    assert type(blocks.convert(model).odd) is kind
    assert f"left 1 {kind.__name__} alone (first: odd)" in caplog.text
    assert not getattr(model.odd, "seen", None)


def test_one_summary_says_what_was_taken_and_left(caplog):
    caplog.set_level("INFO", "blocks")
    stack = blocks.TransformerStack(8, 2, 1, "attnres")
    blocks.convert(nn.Sequential(nn.LayerNorm(8), Llama(), Llama(), LOOK_ALIKES["gate"](), stack))
    assert caplog.messages == [
        "convert took 1 LayerNorm, 2 Llama. It left 1 Scale alone (first: 3): it takes more than one input."
    ]


def test_the_backend_is_checked_and_can_be_changed(pair):
    _, converted = pair
    with pytest.raises(ValueError, match="backend must be one of"):
        blocks.convert(converted, backend="quick")
    assert not runs_on_the_kernel(blocks.convert(blocks.convert(converted, backend="reference")), tokens())
    assert runs_on_the_kernel(blocks.convert(converted, backend="fused"), tokens())
    assert blocks.convert(blocks.LayerNorm(8), backend="reference").backend == "reference"


def test_a_class_is_asked_once_for_each_mix_of_dtypes_and_unseen():
    asked = []
    norm = blocks.convert(homemade(lambda m, x: asked.append(x.shape) or Llama.forward(m, x)))
    asked.clear()
    counts = []
    for x in tokens(), tokens(), tokens().bfloat16():
        with Count() as count:
            norm(x)
        counts.append(count.launches)
    assert asked == [(1, 8)] * 2
    assert counts[0] == counts[1]


@pytest.mark.parametrize("result", [torch.float32, torch.bfloat16], ids=str)
def test_a_class_that_looks_at_autocast_is_asked_under_it(result):
    def forward(module, x):
        return Llama.forward(module, x).to(result if torch.is_autocast_enabled("cpu") else x.dtype)

    norm = blocks.convert(homemade(forward))
    assert norm(tokens()).dtype == torch.float32
    with torch.autocast("cpu"):
        assert runs_on_the_kernel(norm, tokens())
        assert norm(tokens()).dtype == result


@pytest.mark.parametrize("ordering", ["post", "sandwich"])
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_revert_makes_our_norms_pytorchs(ordering, norm, caplog):
    ours = randomize(blocks.TransformerStack(8, 2, 2, ordering, norm, qk_norm=True))
    reverted, x = blocks.revert(copy.deepcopy(ours)), torch.randn(2, 3, 8)
    kinds = {type(module) for module in reverted.modules() if isinstance(module, (nn.LayerNorm, nn.RMSNorm))}
    assert kinds == {nn.LayerNorm if norm == "layer" else nn.RMSNorm}
    assert list(reverted.state_dict()) == list(ours.state_dict())
    assert_close(reverted(x), ours(x))
    assert not caplog.text


@pytest.mark.parametrize("ordering", ["pre", "post"])
def test_revert_keeps_a_float32_stream_working(ordering, caplog):
    stack = blocks.TransformerStack(8, 2, 1, ordering, dtype=torch.bfloat16, stream_dtype=torch.float32)
    x = torch.randn(2, 3, 8).bfloat16()
    assert_close(stack(x), blocks.revert(stack)(x))
    assert "would refuse the stream's dtype" in caplog.text


def test_revert_names_what_has_no_counterpart(caplog):
    model = nn.ModuleDict({"add": blocks.PostNormResidual(8), "gemma": blocks.final_norm(8, "pre", "rms1p")})
    model.wrapper = blocks.SublayerWrapper(8, "mhc", layer=0, depth=1, sublayer=0)
    blocks.revert(model)
    assert "alone (first: wrapper.design)" in caplog.text
    assert "left 1 PostNormResidual alone (first: add)" in caplog.text
    assert "left 1 ZeroCenteredNorm alone (first: gemma)" in caplog.text
    assert type(model.add) is blocks.PostNormResidual


def test_everything_around_a_norm_remains():
    shared = nn.LayerNorm(8, eps=0.1)
    model = randomize(nn.Sequential(shared, nn.Linear(8, 8), nn.RMSNorm(8), shared, nn.LayerNorm((3, 8), bias=False)))
    model[2].eval().requires_grad_(False)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    x, parameters, keys = torch.randn(2, 3, 8), list(model.parameters()), list(model.state_dict())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    expected = with_gradients(model(x), trained)

    assert blocks.convert(blocks.convert(model)) is model
    assert all(map(isinstance, model[0:5:2], [blocks.LayerNorm, blocks.RMSNorm, blocks.LayerNorm]))
    assert model[0] is model[3]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert (model[0].training, model[2].training, model[2].weight.requires_grad) == (True, False, False)
    assert_close(with_gradients(model(x), trained), expected)
    assert len(calls) == 4


def test_conversion_on_the_meta_device_and_in_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        assert isinstance(blocks.convert(homemade(lambda m, x: m.weight * unit(m, x))), blocks.RMSNorm)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("hooked", [False, True], ids=["fast path", "hooked"])
@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_in_inference(padded, hooked, monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = randomize(nn.TransformerEncoder(layer, 2, nn.LayerNorm(16))).eval()
    if hooked:  # A hook turns the layer's fast path off, and its norms then receive the nested tensors.
        model.layers[0].norm1.register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    seen, kind = [], type(blocks.convert(nn.LayerNorm(16)))
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: seen.append(x.is_nested) or forward(self, x))
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        assert_close(blocks.convert(model)(x, src_key_padding_mask=padding), expected)
    assert seen == [padded] * 2 * hooked + [False]


@pytest.mark.parametrize("affine", [True, False])
def test_jagged_tensors(affine):
    norm = randomize(nn.LayerNorm(8, elementwise_affine=affine))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged)
    expected = norm(x.values()) + x.values()
    assert_close((blocks.convert(norm)(x) + x).values(), expected)


@pytest.mark.parametrize("build", [lambda: nn.LayerNorm(8), lambda: homemade(Llama.forward)])
def test_a_norm_that_was_patched_and_restored_is_taken(build):
    norm, x = randomize(build()), torch.randn(3, 8)
    norm.forward, expected = norm.forward, norm(x)
    assert runs_on_the_kernel(blocks.convert(norm), x)
    assert_close(norm(x), expected)


def test_after_a_change_of_an_attribute_the_classs_own_code_runs():
    norm, x = homemade(lambda m, x: m.factor * Llama.forward(m, x)), torch.randn(3, 8)
    norm.factor = 1
    expected = blocks.convert(norm)(x)
    norm.factor, norm.note = 1, "new"
    assert runs_on_the_kernel(norm.eval(), x)
    norm.factor = 2
    assert_close(norm(x), 2 * expected)
    assert_close(blocks.revert(norm)(x), 2 * expected)


def test_a_converted_norm_follows_an_attribute_whose_default_is_on_the_class():
    class OffsetRMSNorm(nn.Module):
        offset = 0.0

        def __init__(self):
            super().__init__()
            self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

        def forward(self, x):
            return (self.offset + self.weight) * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)

    plain, (converted,), x = OffsetRMSNorm(), blocks.convert(nn.Sequential(OffsetRMSNorm())), torch.randn(2, 8)
    assert isinstance(converted, blocks.RMSNorm)
    plain.offset = converted.offset = 1.0
    assert_close(converted(x), plain(x))
