"""The decoding loop and the KV cache, compared with uncached `transformers` decoders."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaModel, Qwen2Config, Qwen2Model

from la3d.bench.baseline import BaselineDecoder
from la3d.bench.inputs import create_random_prompts, decode_tokens
from la3d.decoding.backend import CacheFullError
from la3d.decoding.generation import Prefix, decode_sequences, select_token
from la3d.decoding.quantization import QUANTIZED_PROJECTIONS
from la3d.decoding.transformer import CachedTransformer
from la3d.sequence.formats.compact import VOCABULARY_SIZE, CompactFormat
from la3d.sequence.grammar import DecodingConstraints, Grammar

BOXES = np.array([[0.1, 0.2, 0.5, 0.6], [0.4, 0.1, 0.9, 0.3]])
FORMAT = CompactFormat()
ARCHITECTURES = {"llama": (LlamaModel, LlamaConfig), "qwen2": (Qwen2Model, Qwen2Config)}
UNCONSTRAINED = DecodingConstraints(max_objects=3)
PROPOSALS = DecodingConstraints(proposals=BOXES)
BOX_PROMPT = DecodingConstraints(boxes=BOXES)
CLICK_PROMPT = DecodingConstraints(click=BOXES[0, :2])


class TinyDecoder:
    """A decoder with random weights that counts the calls of its output head."""

    def __init__(self, model_class, config_class):
        torch.manual_seed(0)
        config = config_class(
            vocab_size=VOCABULARY_SIZE,
            hidden_size=32,
            intermediate_size=48,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
        )
        self.hf_model = model_class(config).eval()
        for parameter in self.hf_model.requires_grad_(False).parameters():
            parameter.normal_(std=0.4)
        self.prefix = Prefix(torch.randn(5, 32), self.hf_model.embed_tokens.weight)
        self.transformer = self.create_transformer(80)
        self.output_weight = torch.randn(VOCABULARY_SIZE, 32)
        self.step_count = 0

    def create_transformer(self, capacity):
        return CachedTransformer(deepcopy(self.hf_model), capacity)

    def create_prefix(self, length):
        return Prefix(torch.randn(length, 32), self.prefix.token_embeddings)

    def compute_logits(self, hidden, allowed):
        self.step_count += 1
        return self.output_weight[list(allowed)] @ hidden

    def decode_cached(self, grammar):
        results = decode_sequences(self.transformer, self.compute_logits, [self.prefix], [grammar])
        return (decoded for _, decoded in results)

    def decode_uncached(self, constraints, prefix=None):
        prefix = prefix or self.prefix
        grammar = Grammar(constraints, FORMAT)
        while allowed := grammar.allowed:
            inputs = torch.cat([prefix.embeddings, prefix.token_embeddings[grammar.tokens]])
            hidden = self.hf_model(inputs_embeds=inputs[None]).last_hidden_state[0, -1]
            grammar.accept(*select_token(self.compute_logits(hidden, allowed), allowed))
        return grammar


@pytest.fixture(params=ARCHITECTURES)
def decoder(request):
    return TinyDecoder(*ARCHITECTURES[request.param])


@pytest.mark.parametrize("constraints", [UNCONSTRAINED, PROPOSALS, BOX_PROMPT, CLICK_PROMPT])
def test_cached_decoding_equals_uncached_decoding(decoder, constraints):
    grammar = Grammar(constraints, FORMAT)
    reference = decoder.decode_uncached(constraints)
    for actual, expected in zip(decoder.decode_cached(grammar), reference.objects, strict=True):
        assert actual.numbers == pytest.approx(expected.numbers, abs=1e-3)
    assert grammar.tokens == reference.tokens


def test_forced_tokens_need_no_step_and_objects_are_streamed(decoder):
    objects = decoder.decode_cached(Grammar(PROPOSALS, FORMAT))
    next(objects)
    assert decoder.step_count == 1 + 9
    assert len(list(objects)) == 1
    assert decoder.step_count == 1 + 9 + 9


def test_interleaved_batches_do_not_share_a_cache(decoder):
    batch = [PROPOSALS, DecodingConstraints(proposals=BOXES / 2)]
    grammars = [Grammar(constraints, FORMAT) for constraints in batch]
    list(zip(*map(decoder.decode_cached, grammars), strict=True))
    for grammar, constraints in zip(grammars, batch, strict=True):
        assert grammar.tokens == decoder.decode_uncached(constraints).tokens


@pytest.mark.parametrize("capacity", [80, 1000])
def test_batched_decoding_equals_unbatched_even_if_the_cache_overflows(decoder, capacity):
    batch = [PROPOSALS, CLICK_PROMPT, UNCONSTRAINED] * 2
    prefixes = [decoder.create_prefix(length) for length in range(1, 7)]
    grammars = [Grammar(constraints, FORMAT) for constraints in batch]
    transformer = decoder.create_transformer(capacity)
    results = list(decode_sequences(transformer, decoder.compute_logits, prefixes, grammars))
    for index, grammar in enumerate(grammars):
        assert grammar.tokens == decoder.decode_uncached(batch[index], prefixes[index]).tokens
        assert [decoded for sequence, decoded in results if sequence == index] == grammar.objects


def test_a_sequence_longer_than_the_cache_raises(decoder):
    decoder.transformer = decoder.create_transformer(16)
    with pytest.raises(CacheFullError, match="capacity of 16"):
        list(decoder.decode_cached(Grammar(BOX_PROMPT, FORMAT)))


def test_cuda_graph_padding_preserves_tokens_and_warm_up_covers_all_shapes(decoder, monkeypatch):
    shapes = set()
    forward = CachedTransformer.forward

    def record_shape(self, keys_values, slot_sequences, hidden, indices, *, length):
        shapes.add((len(hidden), length))
        return forward(self, keys_values, slot_sequences, hidden, indices, length=length)

    monkeypatch.setattr("la3d.decoding.transformer.uses_cuda_graphs", lambda _: True)
    monkeypatch.setattr(CachedTransformer, "forward", record_shape)
    transformer = decoder.create_transformer(1024)
    transformer.warm_up()
    warm_up_shapes = shapes.copy()
    batch = [PROPOSALS, UNCONSTRAINED] * 3
    prefix = decoder.create_prefix(70)
    grammars = [Grammar(constraints, FORMAT) for constraints in batch]
    list(decode_sequences(transformer, decoder.compute_logits, [prefix] * 6, grammars))
    assert shapes == warm_up_shapes
    for grammar, constraints in zip(grammars, batch, strict=True):
        assert grammar.tokens == decoder.decode_uncached(constraints, prefix).tokens


def test_forward_compiles_to_one_static_graph(decoder):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    keys_values = torch.zeros(2, 1, 4, 80, 8)
    slot_sequences = torch.zeros(80, dtype=torch.long)
    compiled = torch.compile(decoder.transformer.forward, fullgraph=True, backend=record_graph)
    with decoder.transformer.acquire_cache() as forward:
        for position, embedding in enumerate(decoder.prefix.embeddings.split(1)):
            indices = torch.tensor([[position, 0, position]])
            actual = compiled(keys_values, slot_sequences, embedding, indices, length=64)
            torch.testing.assert_close(actual[0], forward({0: embedding})[0])
    assert len(graphs) == 1


def test_compiled_layers_call_their_compiled_methods(decoder, monkeypatch):
    called_names = set()

    def compile_stub(method, options):
        def call_method(*arguments):
            called_names.add(method.__name__)
            return method(*arguments)

        return call_method

    monkeypatch.setattr(torch, "compile", compile_stub)
    monkeypatch.setattr("la3d.decoding.layer.set_kernel_cache_directory", lambda: None)
    transformer = CachedTransformer(deepcopy(decoder.hf_model), 80, compile_layers=True)
    with transformer.acquire_cache() as forward:
        forward({0: decoder.prefix.embeddings})
    assert called_names == {"project_qkv", "apply_output_and_mlp"}


@pytest.mark.parametrize("row_count", [1, 16])
@pytest.mark.parametrize(
    ("precision", "max_error"), [("fp8", 0.06), ("int4", 0.1), ("float16", 0.001)]
)
@torch.no_grad()
def test_quantized_projections_have_bounded_relative_error(row_count, precision, max_error):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 32) for _ in range(2)]
    inputs = torch.randn(row_count, 64)
    layers[1].weight *= 1000
    outputs = QUANTIZED_PROJECTIONS[precision](*layers)(inputs).chunk(2, dim=1)
    for actual, layer in zip(outputs, layers, strict=True):
        assert (actual - layer(inputs)).norm() < max_error * layer(inputs).norm()


def test_nan_logits_raise(decoder):
    decoder.output_weight[:] = torch.nan
    with pytest.raises(FloatingPointError):
        list(decoder.decode_cached(Grammar(BOX_PROMPT, FORMAT)))


def test_edge_decodes_the_same_tokens_as_hf_generate(detector):
    baseline = BaselineDecoder(detector.model)
    prompts = create_random_prompts(detector.model, 11, np.random.default_rng(1))
    sequences = decode_tokens(detector.model, prompts)
    assert sequences == [baseline.generate_tokens(prompt) for prompt in prompts]
    assert [len(tokens) for tokens in sequences] == [8 * 14 + 1, 3 * 14 + 1]
