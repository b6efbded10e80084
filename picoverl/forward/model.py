"""The one forward pass: a `Pack` in, and a few numbers for each response token out."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from picoverl import distributed
from picoverl.errors import ConfigError, first_line, notice
from picoverl.forward import attention, cpu, recurrent
from picoverl.forward.head import HeadOptions, chunked_statistics, head_logits, token_statistics
from picoverl.forward.packing import Pack
from picoverl.extensions.sequence_parallel import UlyssesAttention
from picoverl.models import wrappers

from typing import Any

import torch
from torch import nn

from picoverl.forward.packing import Pack


class FlopCounter:
    """The model's own operations on the tokens that really ran. Recomputation does not count."""

    def __init__(self, model: Any) -> None:
        config, head = model.config.get_text_config(), model.get_output_embeddings()
        experts = getattr(config, "num_experts_per_tok", None)
        self.per_token = sum(
            2 * (weight[0].numel() * experts if experts and weight.dim() == 3 else weight.numel())
            for module in model.base_model.modules()
            if not isinstance(module, nn.Embedding)
            for weight in module.parameters(recurse=False)
        )
        self.per_target = 0 if head is None else 2 * head.weight.numel()
        self.per_pair = 4 * config.num_hidden_layers * config.hidden_size  # of query and key
        self.in_training = 3 if all(each.requires_grad for each in model.parameters()) else 2
        self.total = 0.0

    def add(self, pack: Pack, ranks: int = 1) -> None:
        """`ranks` share the work on these tokens."""
        pairs = float(pack.row.positions().sum() + pack.input_ids.numel() * pack.parts / 2)
        forward = self.per_token * pack.input_ids.numel() + self.per_target * len(pack.targets)
        forward += self.per_pair * pairs / pack.parts
        self.total += forward / ranks * (self.in_training if torch.is_grad_enabled() else 1)




class TokenModel(nn.Module):
    """A transformers model on packed rows. The head is inside, so that FSDP gathers it too.

    A model that the packed pass cannot serve has `is_packed` false, and must get one sample at a
    time: a pack of one is simply the sequence.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.tensor_parallel_size = 1  # until it is sharded
        with _stand_in_weights(model), recurrent.reference_kernels(model):
            obstacle = _why_not_packable(model)
            has_other_head = bool(obstacle) and _has_other_head(model)
        self.is_packed = not any(distributed.gather_lists([obstacle]))
        self.has_chunked_head = not any(distributed.gather_lists([has_other_head]))
        attention.choose(model, attention.NAME if self.is_packed else unpacked_attention(model))
        self.has_towers = bool(wrappers.towers_of(model))
        if self.has_towers and not self.is_packed:
            raise ConfigError(f"model.path: media need the packed pass, but {obstacle}.")
        cpu.use_onednn(model)
        self.flops = FlopCounter(model)
        if not self.is_packed:
            notice(
                f"note: {type(model).__name__} takes the plain forward pass, one sample at a "
                f"time, which is slower: {obstacle}."
            )

    def hidden(self, pack: Pack) -> Tensor:
        if not self.is_packed:
            return _eager_pass(self.model.base_model, pack)
        media = _media_inputs(self.model, pack) if self.has_towers else None
        layout: attention.Layout = attention.PackedLayout(pack.segments, media and media.pictures)
        layout = UlyssesAttention(layout, pack.parts, pack.mesh) if pack.parts > 1 else layout
        if media is None:
            return _packed_hidden(self.model, pack, layout)
        output = self.model.get_decoder()(**media.arguments, use_cache=False, layout=layout)
        hidden: Tensor = output.last_hidden_state[0].index_select(0, pack.response_index)
        # FSDP reduces only the gradients that there are, and another rank may have a picture.
        towers = (x for tower in wrappers.towers_of(self.model) for x in tower.parameters())
        is_shared = torch.is_grad_enabled() and distributed.size() > 1
        return hidden + 0 * sum(x.mean() for x in towers if is_shared and x.requires_grad)


class PolicyModel(TokenModel):
    def __init__(
        self, model: Any, temperature: float, top_k: int = 0, top_among: int | None = None
    ) -> None:
        super().__init__(model)
        self.wanted = HeadOptions((), temperature, top_k, top_among)

    def forward(self, pack: Pack, names: Collection[str]) -> dict[str, Tensor]:
        wanted = replace(self.wanted, names=names)
        if self.has_chunked_head:
            outputs = chunked_statistics(self.model, self.hidden(pack), pack.targets, wanted)
        else:
            outputs = token_statistics(_eager_pass(self.model, pack).float(), pack.targets, wanted)
        return {name: outputs[name] for name in names}


class ValueModel(TokenModel):
    """The value at token t is that of the state before it, so it cannot depend on token t."""

    def __init__(self, backbone: Any, head: nn.Linear) -> None:
        super().__init__(backbone)
        self.head = head

    def forward(self, pack: Pack, names: Collection[str]) -> dict[str, Tensor]:
        bias = None if self.head.bias is None else self.head.bias.float()
        values = nn.functional.linear(self.hidden(pack).float(), self.head.weight.float(), bias)
        return {"values": values[:, 0].clone()}  # FSDP's backward hook can miss a view


def _media_inputs(model: Any, pack: Pack) -> Any:
    from picoverl.extensions.media import inputs

    sequences = (inputs.Sequence(torch.cat([p, r[:-1]]), places) for p, r, places in pack.samples())
    size = pack.input_ids.numel()
    own = slice(pack.part * size, (pack.part + 1) * size)
    return inputs.for_row(model, pack.row.ids(), pack.row.positions(), sequences, own)


def _packed_hidden(model: Any, pack: Pack, layout: attention.Layout) -> Tensor:
    output = model.base_model(
        input_ids=pack.input_ids, position_ids=pack.position_ids, use_cache=False, layout=layout
    )
    hidden: Tensor = output.last_hidden_state[0].index_select(0, pack.response_index)
    return hidden


def _eager_pass(model: Any, pack: Pack) -> Tensor:
    """A language model's logits, or a backbone's hidden states, for a pack of one sample."""
    output: Tensor = model(input_ids=pack.input_ids, use_cache=False)[0][0]
    return output.index_select(0, pack.response_index)


@contextmanager
def _stand_in_weights(model: Any) -> Iterator[None]:
    """Random numbers for a model that is not loaded yet: all its tensors share one buffer."""
    empty = {name: each for name, each in model.named_parameters() if each.is_meta}
    size = max((each.numel() for each in empty.values()), default=0) + 64 * len(empty)
    noise = torch.randn(size, generator=distributed.generator("stand-ins"))
    noise *= model.config.get_text_config().hidden_size ** -0.5
    swapped = []
    for index, (name, parameter) in enumerate(empty.items()):
        values = noise[64 * index :][: parameter.numel()].view(parameter.shape)
        is_gain = parameter.dim() == 1 and not name.endswith("bias")
        swapped.append((parameter, nn.Parameter(values + 1 if is_gain else values)))
    for pair in swapped:
        torch.utils.swap_tensors(*pair)
    try:
        yield
    finally:
        for pair in swapped:
            torch.utils.swap_tensors(*pair)


def unpacked_attention(model: Any) -> str:
    """For the plain pass. SDPA keeps no scores, but it would leave a soft cap out."""
    has_cap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not has_cap else "eager"


@torch.no_grad()
def _has_other_head(model: Any) -> bool:
    """Whether it makes its logits in a way that the chunked head does not know."""
    if model is model.base_model:
        return model.get_output_embeddings() is not None
    ids = torch.randint(
        model.config.get_text_config().vocab_size, (5,), generator=distributed.generator("probe")
    )
    pack = Pack([0], [ids[:2]], [ids[2:]], torch.device("cpu"))
    model.set_attn_implementation("eager")
    expected = _eager_pass(model, pack)
    with suppress(Exception):  # whatever an unknown architecture makes of our arguments
        actual = head_logits(model, _eager_pass(model.base_model, pack))
        return not (actual - expected).abs().max() < 1e-4 * expected.abs().max()
    return True


def known_reason_not_to_pack(model: Any) -> str:
    """To the packed pass, from the config alone. These would not show on a few tokens."""
    config = model.config.get_text_config()
    adapted = {getattr(layer, "layer_idx", None) for layer in recurrent.adapt(model)}
    for index, kind in enumerate(getattr(config, "layer_types", None) or []):
        if kind not in ("full_attention", "sliding_attention") and index not in adapted:
            return f"it has {kind} layers, for which there is no adapter"
    if "longrope" in str(getattr(config, "rope_parameters", "")):
        return "its position encoding depends on the sequence's length"
    if "local" in getattr(config, "attention_layers", ()):
        return "it has local attention layers"
    return ""


@torch.no_grad()
def _why_not_packable(model: Any) -> str:
    """Compare the packed pass with the model's own on a few tokens. Empty if they agree."""
    if obstacle := known_reason_not_to_pack(model):
        return obstacle
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or [])
    ids = torch.randint(config.vocab_size, (26,), generator=distributed.generator("probe"))
    preamble, first, second, *responses = ids.split([8, 5, 3, 4, 3, 3])
    first, second = torch.cat([preamble, first]), torch.cat([preamble, second])
    samples = [(0, first, responses[0]), (0, first, responses[1]), (1, second, responses[2])]
    host = torch.device("cpu")
    model.set_attn_implementation("eager")
    expected = torch.cat([_eager_pass(model, Pack([g], [p], [r], host)) for g, p, r in samples])

    groups, prompts, responses = map(list, zip(*samples, strict=True))
    pack = Pack(groups, prompts, responses, host)
    layout = attention.PackedLayout(pack.segments)
    try:
        model.set_attn_implementation(attention.NAME)
        actual = _packed_hidden(model, pack, layout)
        if model is not model.base_model:
            actual = head_logits(model, actual)
        error = float((actual - expected).abs().max() / expected.abs().max())
    except Exception as failure:  # whatever an unknown architecture makes of our arguments
        return f"the packed pass fails on it ({first_line(failure)})"
    if not (layout.options_seen or recurrent.adapt(model)):
        return "it does not use transformers' attention interface"
    has_window = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if has_window and not any(each.window for each in layout.options_seen):
        return "it does not pass its sliding window to the attention function"
    return "" if error < 1e-4 else f"the packed pass differs from its own by {error:.1e}"
