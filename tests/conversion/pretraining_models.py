"""Small models that do to their stream what those of nanochat, modded-nanogpt and torchtitan do."""

import torch
from torch import nn
from torch.nn import functional as F

DIM, WORDS, HEADS, DEPTH = 16, 20, 2, 4


def rms(x):
    return F.rms_norm(x, (x.size(-1),))


def attend(q, k, v):
    return F.scaled_dot_product_attention(*(own.transpose(1, 2) for own in (q, k, v)), is_causal=True).transpose(1, 2)


class ChatAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.c_proj = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)

    def forward(self, x, values, turn):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(2)
        return self.c_proj(attend(rms(q * turn), rms(k * turn), v + values.view_as(v)).flatten(2))


class ChatMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_fc, self.c_proj = nn.Linear(DIM, 2 * DIM, bias=False), nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, x):
        return self.c_proj(self.c_fc(x).relu().square())


class ChatBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn, self.mlp = ChatAttention(), ChatMLP()

    def forward(self, x, values, turn):
        x = x + self.attn(rms(x), values, turn)
        return x + self.mlp(rms(x))


class Chat(nn.Module):
    """No norm is a module. The embedding is added before each block, and a middle output is subtracted at the end."""

    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(self.block() for _ in range(DEPTH))
        self.transformer = nn.ModuleDict(dict(wte=nn.Embedding(WORDS, DIM), h=blocks))
        self.values = nn.ModuleDict({str(number): nn.Embedding(WORDS, DIM) for number in range(DEPTH)})
        self.keep, self.again = nn.Parameter(torch.empty(DEPTH)), nn.Parameter(torch.empty(DEPTH))
        self.back, self.lm_head = nn.Parameter(torch.empty(1)), nn.Linear(DIM, WORDS, bias=False)
        self.init_weights()

    def block(self):
        return ChatBlock()

    @torch.no_grad()
    def init_weights(self):
        for name, module in self.named_modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0 if name.endswith("c_proj") else 0.3)
        self.keep.fill_(1.1), self.again.fill_(0.1), self.back.fill_(0.2)
        turn = torch.arange(32.0 * DIM // HEADS, device=self.keep.device).cos().view(1, 32, 1, -1)
        self.register_buffer("turn", turn, persistent=False)

    def forward(self, ids):
        assert ids.device == self.turn.device
        x = x0 = rms(self.transformer.wte(ids))
        for number, block in enumerate(self.transformer.h):
            x = self.keep[number] * x + self.again[number] * x0
            x = block(x, self.values[str(number)](ids), self.turn[:, : ids.size(1)])
            if number == 1:
                middle = x
        x = x - self.back.to(x.dtype) * middle
        return 15 * torch.tanh(self.lm_head(rms(x)).float() / 15)


class SpeedrunBlock(ChatBlock):
    def forward(self, x, x0, weights, values, turn):
        return super().forward(weights[0] * x + weights[1] * x0, values, turn)


class Speedrun(Chat):
    """Each block adds the embedding itself, and the second half gets skips from the first."""

    def block(self):
        return SpeedrunBlock()

    def forward(self, ids):
        x = x0 = rms(self.transformer.wte(ids))
        skips, weights = [], torch.stack([self.keep, self.again], 1)
        for number, block in enumerate(self.transformer.h):
            if number >= DEPTH // 2:
                x = self.back * skips.pop() + x
            x = block(x, x0, weights[number], self.values[str(number)](ids), self.turn[:, : ids.size(1)])
            if number < DEPTH // 2:
                skips.append(x)
        x -= self.back * x0
        return self.lm_head(rms(x))


class TitanBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(DIM, 1e-5), nn.RMSNorm(DIM, 1e-5)
        self.wqkv, self.wo = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.feed_forward = nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.SiLU(), nn.Linear(2 * DIM, DIM))

    def forward(self, x, freqs_cis):
        q, k, v = self.wqkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).unbind(2)
        q, k = (torch.view_as_complex(own.float().unflatten(-1, (-1, 2)).contiguous()) for own in (q, k))
        q, k = (torch.view_as_real(own * freqs_cis[: x.shape[1], None]).flatten(3).type_as(v) for own in (q, k))
        h = x + self.wo(attend(q, k, v).flatten(2))
        return h + self.feed_forward(self.ffn_norm(h))

    def init_weights(self):
        for module in self.attention_norm, self.ffn_norm, self.wqkv, self.wo, *self.feed_forward[::2]:
            module.reset_parameters()


class Titan(nn.Module):
    """Its blocks are in a dict, its rotations are complex, and its initialiser calls only the modules that it knows."""

    def __init__(self):
        super().__init__()
        self.tok_embeddings, self.output = nn.Embedding(WORDS, DIM), nn.Linear(DIM, WORDS, bias=False)
        self.layers = nn.ModuleDict({str(number): TitanBlock() for number in range(DEPTH)})
        self.norm = nn.RMSNorm(DIM, 1e-5)
        self.register_buffer("freqs_cis", self.rotations(), persistent=False)

    def rotations(self):
        angles = torch.outer(torch.arange(32.0), 0.5 ** torch.arange(DIM // HEADS // 2))
        return torch.polar(torch.ones_like(angles), angles)

    def init_weights(self):
        self.freqs_cis = self.rotations()
        for module in self.tok_embeddings, self.norm, self.output:
            module.reset_parameters()
        for layer in self.layers.values():
            layer.init_weights()

    def forward(self, ids):
        h = self.tok_embeddings(ids)
        for layer in self.layers.values():
            h = layer(h, self.freqs_cis)
        return self.output(self.norm(h))


def with_every_weight(model):
    """Projections of zero would hide any error of wiring."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model
