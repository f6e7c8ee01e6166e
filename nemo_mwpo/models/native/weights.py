"""Lists a native model's weights: each one's name in Megatron, its Hugging Face parts, and how it is split."""

from collections.abc import Iterator, Mapping

from nemo_mwpo.models.native.architecture import Architecture
from nemo_mwpo.models.native.features import Experts, KVHeads, Latent, Recurrence
from nemo_mwpo.models.weight import Kind, Shape, Weight

EMBEDDINGS, FINAL_NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
# The norms before and after attention, and before and after the MLP, as Transformer Engine's layers name them
NORM_KEYS = (
    *("self_attention.linear_qkv.layer_norm_weight", "self_attention.linear_proj.post_layernorm.weight"),
    *("mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc2.post_layernorm.weight"),
)

# Maps Megatron's key of a weight, within a layer, to its kind and the shapes of its Hugging Face parts.
Table = dict[str, tuple[Kind, dict[str, Shape]]]


def _linear(key: str, kind: Kind, rows: Mapping[str, int], columns: int, bias: bool = False) -> Table:
    """Returns the entries of a linear layer that fuses the Hugging Face layers in ``rows``, with their row counts."""
    table: Table = {f"{key}.weight": (kind, {f"{name}.weight": (count, columns) for name, count in rows.items()})}
    if bias:
        biases: dict[str, Shape] = {f"{name}.bias": (count,) for name, count in rows.items()}
        table[f"{key}.bias"] = (Kind.WHOLE if kind is Kind.ROW_PARALLEL else kind, biases)
    return table


def _attention(model: Architecture, heads: KVHeads) -> Table:
    hidden = model.hidden_size
    queries, keys = model.heads * heads.size, heads.count * heads.size
    if model.latent:
        table = _mla(model, model.latent)
        outputs = model.heads * model.latent.value_size
    else:
        rows = {"self_attn.q_proj": queries * (2 if model.attention_gate else 1), "self_attn.k_proj": keys}
        rows |= {"self_attn.v_proj": keys} if heads.has_values else {}
        table = _linear("linear_qkv", Kind.QKV, rows, hidden, model.has_bias("qkv"))
        outputs = queries
    table |= _linear("linear_proj", Kind.ROW_PARALLEL, {"self_attn.o_proj": hidden}, outputs, model.has_bias("output"))
    if model.qk_norm:
        for letter, whole in (("q", queries), ("k", keys)):
            kind, size = (Kind.WHOLE, heads.size) if model.qk_norm == "head" else (Kind.COLUMN_PARALLEL, whole)
            table[f"{letter}_layernorm.weight"] = (kind, {f"self_attn.{letter}_norm.weight": (size,)})
    if model.sinks:
        table["sinks"] = (Kind.COLUMN_PARALLEL, {"self_attn.sinks": (model.heads,)})
    return {f"self_attention.{key}": entry for key, entry in table.items()}


def _mla(model: Architecture, latent: Latent) -> Table:
    hidden = model.hidden_size
    bias = model.has_bias("qkv")

    def low_rank(name: str, down: str, rank: int, rope_size: int, head_size: int) -> Table:
        """Returns a down-projection to ``rank`` (and the keys' shared RoPE part), its norm and the up-projection."""
        up_rows = {f"self_attn.{name}_b_proj": model.heads * head_size}
        return {
            **_linear(f"linear_{name}_down_proj", Kind.WHOLE, {f"self_attn.{down}": rank + rope_size}, hidden, bias),
            f"{name}_layernorm.weight": (Kind.WHOLE, {f"self_attn.{name}_a_layernorm.weight": (rank,)}),
            **_linear(f"linear_{name}_up_proj", Kind.COLUMN_PARALLEL, up_rows, rank),
        }

    query_size = latent.plain_size + model.head_size
    if latent.query_rank:
        queries = low_rank("q", "q_a_proj", latent.query_rank, 0, query_size)
    else:
        rows = {"self_attn.q_proj": model.heads * query_size}
        queries = _linear("linear_q_up_proj", Kind.COLUMN_PARALLEL, rows, hidden)
    key_value_size = latent.plain_size + latent.value_size
    return queries | low_rank("kv", "kv_a_proj_with_mqa", latent.key_rank, model.head_size, key_value_size)


def _recurrence(hidden: int, spec: Recurrence) -> Table:
    rows = spec.projected
    values = rows["v"]
    if spec.is_stored_by_group:
        rows = {fused: sum(rows[letter] for letter in fused) for fused in ("qkvz", "ba")}
    table = _linear("in_proj", Kind.QKV, {f"linear_attn.in_proj_{name}": x for name, x in rows.items()}, hidden)
    channels = {f"linear_attn.conv1d_{name}": count for name, count in spec.convolved.items()}
    table["conv_weight"] = (Kind.QKV, {f"{name}.weight": (count, 1, spec.taps) for name, count in channels.items()})
    if spec.conv_bias:
        table["conv_bias"] = (Kind.QKV, {f"{name}.bias": (count,) for name, count in channels.items()})
    for name in ("dt_bias", "A_log") if spec.is_delta else ("dt_bias", "A_log", "D"):
        table[name] = (Kind.COLUMN_PARALLEL, {f"linear_attn.{name}": (spec.heads,)})
    kind, size = (Kind.WHOLE, spec.value_size) if spec.is_delta else (Kind.COLUMN_PARALLEL, values)
    table["norm_weight"] = (kind, {"linear_attn.norm.weight": (size,)})
    table |= _linear("out_proj", Kind.ROW_PARALLEL, {"linear_attn.out_proj": hidden}, values)
    return {f"recurrence.{key}": entry for key, entry in table.items()}


def _mlp(model: Architecture, name: str, inputs: int, size: int, bias: bool) -> Table:
    rows = {f"{name}.{part}_proj": size for part in (("gate", "up") if model.is_gated else ("up",))}
    first = _linear(f"{name}.linear_fc1", Kind.COLUMN_PARALLEL, rows, inputs, bias)
    return first | _linear(f"{name}.linear_fc2", Kind.ROW_PARALLEL, {f"{name}.down_proj": inputs}, size, bias)


def _moe(model: Architecture, experts: Experts) -> Table:
    hidden, latent = model.hidden_size, model.expert_latent_size
    bias = experts.clamp is not None  # Only gpt-oss has biases here.
    table = _linear("mlp.router", Kind.WHOLE, {"mlp.gate": experts.count}, hidden, bias)
    for expert in range(experts.count):
        table |= _mlp(model, f"mlp.experts.{expert}", latent or hidden, experts.size, bias)
    if experts.shared_size:
        table |= _mlp(model, "mlp.shared_experts", hidden, experts.shared_size, False)
    if experts.shared_gate:
        table |= _linear("mlp.shared_gate", Kind.WHOLE, {"mlp.shared_expert_gate": 1}, hidden)
    if latent:
        table |= _linear("mlp.to_latent", Kind.WHOLE, {"mlp.fc1_latent_proj": latent}, hidden)
        table |= _linear("mlp.from_latent", Kind.WHOLE, {"mlp.fc2_latent_proj": hidden}, latent)
    return table


def _experts_beside_mlp(model: Architecture, experts: Experts) -> Table:
    norms = {
        "router_norm": "router.scale",
        "input_norm": "pre_feedforward_layernorm_2.weight",
        "output_norm": "post_feedforward_layernorm_2.weight",
        "dense_norm": "post_feedforward_layernorm_1.weight",
    }
    table: Table = {f"{key}.weight": (Kind.WHOLE, {name: (model.hidden_size,)}) for key, name in norms.items()}
    table["mlp.expert_scales"] = (Kind.WHOLE, {"router.per_expert_scale": (experts.count,)})
    return {f"beside_mlp.{key}": entry for key, entry in (table | _moe(model, experts)).items()}


def _layer(model: Architecture, layer: int) -> Table:
    hidden = model.hidden_size
    norms = zip(NORM_KEYS, model.norms_in(layer), strict=True)
    table: Table = {key: (Kind.WHOLE, {f"{name}_layernorm.weight": (hidden,)}) for key, name in norms if name}
    if heads := model.attention_in(layer):
        table |= _attention(model, heads)
    if recurrence := model.recurrence_in(layer):
        table |= _recurrence(hidden, recurrence)
    if model.has_mlp(layer):
        table |= _mlp(model, "mlp", hidden, model.ffn_size, model.has_bias("mlp"))
    if experts := model.experts_in(layer):
        table |= _experts_beside_mlp(model, experts) if model.experts_beside_mlp else _moe(model, experts)
    return table


def weights_of(model: Architecture) -> Iterator[Weight]:
    """Yields every weight of the model, from the embeddings to the head."""
    hidden = model.hidden_size
    yield Weight("embedding.word_embeddings.weight", None, Kind.VOCABULARY, {EMBEDDINGS: (model.vocabulary, hidden)})
    for layer in range(model.layers):
        heads, recurrence = model.attention_in(layer), model.recurrence_in(layer)
        groups = recurrence.groups if recurrence else heads.count if heads else 1
        for key, (kind, parts) in _layer(model, layer).items():
            named = {f"model.layers.{layer}.{part}": shape for part, shape in parts.items()}
            yield Weight(f"decoder.layers.{key}", layer, kind, named, groups)
    yield Weight("decoder.final_layernorm.weight", None, Kind.WHOLE, {FINAL_NORM: (hidden,)})
    if not model.tied:
        yield Weight("output_layer.weight", None, Kind.VOCABULARY, {HEAD: (model.vocabulary, hidden)})


def constants_of(model: Architecture, layer: int) -> dict[str, tuple[str, Shape]]:
    """Returns a layer's stored tensors that get no gradient: by its buffer's name, each one's own name and shape."""
    constants: dict[str, tuple[str, Shape]] = {}
    experts = model.experts_in(layer)
    if experts and experts.groups:
        constants["mlp.routing_bias"] = f"model.layers.{layer}.mlp.gate.e_score_correction_bias", (experts.count,)
    if model.layer_scales:
        constants["output_scale"] = f"model.layers.{layer}.layer_scalar", (1,)
    return constants
