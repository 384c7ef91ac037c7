"""A causal language model on `TransformerStack`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocks import SublayerWrapper, TransformerStack
from blocks.design import NormLike, OrderingLike
from blocks.transformer.sublayers import Initialiser, projection

from .options import Model


class LanguageModel(nn.Module):
    """Maps ids [batch, tokens] to the logits of each next one, [batch, tokens, vocabulary_size]."""

    def __init__(
        self, model: Model, vocabulary_size: int, context: int, ordering: OrderingLike, norm: NormLike, seed: int
    ) -> None:
        super().__init__()
        init = "normal" if model.init == "gpt2" else model.init
        torch.manual_seed(seed)
        self.characters = nn.Embedding(vocabulary_size, model.dim)
        self.positions = nn.Embedding(context, model.dim) if model.positions == "learned" else None
        self.stack = TransformerStack(
            ordering=ordering,
            norm=norm,
            causal=True,
            init=init,
            positions="rotary" if model.positions == "rotary" else None,
            **model.model_dump(exclude={"init", "positions", "embed_std", "tie_head", "parameters"}),
        )
        self.head = projection(model.dim, [(vocabulary_size, 1.0)], init, bias=model.bias)

        # Drawn again, because a user's norm may have used random numbers and variants must start alike.
        torch.manual_seed(seed)
        for embedding in self.characters, self.positions:
            if embedding is not None:
                nn.init.normal_(embedding.weight, std=model.embed_std)
        for module in self.modules():
            if isinstance(initialise := getattr(module, "reset_parameters", None), Initialiser):
                initialise()
        terms = [wrapper.ordering for wrapper in self.stack.modules() if isinstance(wrapper, SublayerWrapper)]
        # An ordering that already scales with depth is not scaled twice.
        if model.init == "gpt2" and all(own.init_scale == own.input_scale == own.branch_scale == 1 for own in terms):
            for block in self.stack.blocks:
                for sublayer in "attention", "feed_forward":
                    block.get_parameter(f"{sublayer}.output.weight").detach().div_((2 * model.depth) ** 0.5)
        if model.tie_head:
            self.head.weight = self.characters.weight

    def hidden(self, ids: Tensor) -> Tensor:
        x = self.characters(ids)
        return self.stack(x if self.positions is None else x + self.positions.weight[: ids.shape[-1]])

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.hidden(ids))


def mean_loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The loss, in nats, of predicting each token of the windows from those before it."""
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())
