"""transformers' classes for `mhc` and `gated` as designs, each with the parameters of one of ours."""

from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from blocks import Design, Ordering, Site
from blocks.streams import gated, mhc

STREAMS = 4


def _config(at: Site) -> Any:
    return SimpleNamespace(
        hidden_size=at.dim,
        rms_norm_eps=at.eps,
        hc_mult=STREAMS,
        hc_count=STREAMS,
        hc_eps=mhc.E,
        hc_sinkhorn_iters=mhc.ROUNDS,
        hc_lowrank=gated.rank_for(at.dim),
    )


class DeepSeek(Design):
    def __init__(self, at: Site) -> None:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperConnection

        super().__init__(at)
        self.is_first, self.connection = at.index == 0, DeepseekV4HyperConnection(_config(at))

    def read(self, state: Tensor) -> tuple[Tensor, Any]:
        streams = state.unsqueeze(-2).repeat(1, 1, STREAMS, 1) if self.is_first else state
        post, mix, x = self.connection(streams)
        return x, (streams, post, mix)

    def write(self, kept: Any, branch: Tensor) -> Tensor:
        streams, post, mix = kept
        return mix.mT @ streams + post[..., None] * branch[..., None, :]

    def end(self, at: Site) -> nn.Module:
        from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4HyperHead

        return DeepseekV4HyperHead(_config(at))


class Qwen(Design):
    terms = Ordering()

    def __init__(self, at: Site, injects: bool = True) -> None:
        from transformers.models.qwen4.modeling_qwen4 import Qwen4TextGatedResidual

        super().__init__(at)
        self.is_first, self.residual = at.index == 0, Qwen4TextGatedResidual(_config(at), injects)

    def read(self, state: Tensor) -> tuple[Tensor, Any]:
        streams = state.unsqueeze(-2).repeat(1, 1, STREAMS, 1) if self.is_first else state
        x, _, post = self.residual(streams.flatten(-2))
        return x, (streams, post)

    def write(self, kept: Any, branch: Tensor) -> Tensor:
        streams, post = kept
        return streams + post[..., None] * branch[..., None, :]

    def end(self, at: Site) -> nn.Module:
        return nn.Sequential(nn.Flatten(-2), Qwen(at, injects=False).residual)


PEERS: dict[str, type[Design]] = {"mhc": DeepSeek, "gated": Qwen}
