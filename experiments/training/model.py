"""A character-level causal language model on `TransformerStack`."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from blocks import SublayerWrapper, TransformerStack
from blocks.sublayers import Projection

from ..command import user_code
from ..command.settings import TrainSettings


class CharacterModel(nn.Module):
    def __init__(self, settings: TrainSettings, alphabet_size: int) -> None:
        super().__init__()
        model = settings.model
        init = "normal" if model.init == "gpt2" else model.init
        torch.manual_seed(settings.seed)
        self.characters = nn.Embedding(alphabet_size, model.dim)
        self.positions = nn.Embedding(settings.data.context, model.dim)
        self.stack = TransformerStack(
            ordering=user_code.build(settings.ordering),
            norm=user_code.build(settings.norm),
            causal=True,
            init=init,
            **model.model_dump(exclude={"init", "embed_std", "tie_head"}),
        )
        self.head = Projection(model.dim, alphabet_size, (1.0,), init, bias=model.bias)

        # Drawn again, because a user's norm may have used random numbers and variants must start alike.
        torch.manual_seed(settings.seed)
        for embedding in self.characters, self.positions:
            nn.init.normal_(embedding.weight, std=model.embed_std)
        for module in self.modules():
            if isinstance(module, Projection):
                module.reset_parameters()
        terms = [wrapper.ordering for wrapper in self.stack.modules() if isinstance(wrapper, SublayerWrapper)]
        # An ordering that already scales with depth is not scaled twice.
        if model.init == "gpt2" and all(own.init_scale == own.input_scale == 1 for own in terms):
            for block in self.stack.blocks:
                for sublayer in "attention", "feed_forward":
                    block.get_parameter(f"{sublayer}.output.weight").detach().div_((2 * model.depth) ** 0.5)
        if model.tie_head:
            self.head.weight = self.characters.weight

    def hidden(self, characters: Tensor) -> Tensor:
        return self.stack(self.characters(characters) + self.positions.weight[: characters.shape[-1]])

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of predicting each character from those before it."""
        return F.cross_entropy(self.head(self.hidden(windows[:, :-1])).flatten(0, 1), windows[:, 1:].flatten())
