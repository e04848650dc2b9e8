"""The names and shapes of a model's parameters, from its configs, as the format defines them."""


def parameter_shapes(configs):
    text = configs["text"]
    hidden, vocabulary = text["hidden_size"], text["vocab_size"]
    shapes = {
        "text/token_embedding": (vocabulary, hidden),
        "text/output_head": (vocabulary, hidden),
        "text/final_norm": (hidden,),
    }
    for index, kind in enumerate(text["layer_types"]):
        shapes |= under(f"text/layers/{index}", block(text, kind))
    if "mtp" in configs:
        norms = dict.fromkeys(["embedding_norm", "hidden_norm", "final_norm"], (hidden,))
        shapes |= under("mtp", norms | {"input_projection": (hidden, 2 * hidden)})
        shapes |= under("mtp/layers/0", block(text, "full_attention"))
    if "vision" in configs:
        shapes |= under("vision", vision(configs["vision"], hidden))
    for component in configs.keys() & {"dflash", "dflash2"}:
        shapes |= under(component, drafter(configs[component], hidden, vocabulary))
    return shapes


def under(prefix, shapes):
    return {f"{prefix}/{name}": shape for name, shape in shapes.items()}


def block(config, kind):
    hidden = config["hidden_size"]
    shapes = {"input_norm": (hidden,), "post_attention_norm": (hidden,)}
    if kind == "linear_attention":
        shapes |= under("gdn", gdn(config, hidden))
    else:
        shapes |= under("attention", attention(config, hidden))
        shapes["attention/gate"] = shapes["attention/query"]
    if "num_experts" not in config:
        return shapes | under("mlp", mlp(hidden, config["intermediate_size"]))
    shapes |= {"moe/router": (config["num_experts"], hidden), "moe/shared_score": (1, hidden)}
    for expert in (0, config["num_experts"] - 1):
        shapes |= under(f"moe/experts/{expert}", mlp(hidden, config["moe_intermediate_size"]))
    return shapes | under("moe/shared", mlp(hidden, config["shared_expert_intermediate_size"]))


def mlp(hidden, width):
    return {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}


def attention(config, hidden):
    size = config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    return {
        "query": (queries, hidden),
        "output": (hidden, queries),
        **dict.fromkeys(["key", "value"], (keys, hidden)),
        **dict.fromkeys(["query_norm", "key_norm"], (size,)),
    }


def gdn(config, hidden):
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    keys = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    return {
        **dict.fromkeys(["query", "key"], (keys, hidden)),
        **dict.fromkeys(["value", "z"], (heads * size, hidden)),
        **dict.fromkeys(["a_projection", "b_projection"], (heads, hidden)),
        **dict.fromkeys(["a_log", "dt_bias"], (heads,)),
        "convolution": (config["linear_conv_kernel_dim"], 2 * keys + heads * size),
        "norm": (size,),
        "output": (hidden, heads * size),
    }


def vision(config, text_hidden):
    hidden, width = config["hidden_size"], config["intermediate_size"]
    merged = hidden * config["spatial_merge_size"] ** 2
    patch = 3 * config["temporal_patch_size"] * config["patch_size"] ** 2
    linears = {
        "patch_embedding": (hidden, patch),
        "merger/fc1": (merged, merged),
        "merger/fc2": (text_hidden, merged),
    }
    norms = ["merger/norm"]
    for layer in (f"layers/{index}" for index in range(config["depth"])):
        roles = ["query", "key", "value", "output"]
        linears |= under(f"{layer}/attention", dict.fromkeys(roles, (hidden, hidden)))
        linears |= under(f"{layer}/mlp", {"fc1": (width, hidden), "fc2": (hidden, width)})
        norms += [f"{layer}/norm1", f"{layer}/norm2"]
    return {
        "position_embedding": (config["num_position_embeddings"], hidden),
        **linears,
        **{f"{name}_bias": shape[:1] for name, shape in linears.items()},
        **{f"{name}_{kind}": (hidden,) for name in norms for kind in ("weight", "bias")},
    }


def drafter(config, hidden, vocabulary):
    settings = config["dflash_config"]
    shapes = {
        "feature_projection": (hidden, len(settings["target_layer_ids"]) * hidden),
        **dict.fromkeys(["context_norm", "final_norm"], (hidden,)),
    }
    layer = block(config | {"hidden_size": hidden}, "full_attention")
    del layer["attention/gate"]
    layer["attention/context_key"] = layer["attention/context_value"] = layer["attention/key"]
    if rank := settings.get("selector_rank"):
        taps, groups = settings["conv_kernel_size"], hidden // settings["conv_group_size"]
        kernels = {
            "base_kernel": (2, taps, hidden),
            "kernel_projection": (2 * taps * groups, hidden),
        }
        layer |= under("attention_conv", kernels) | under("mlp_conv", kernels)
        books = dict.fromkeys(["predecessor_codebook", "successor_codebook"], (vocabulary, rank))
        shapes |= under("candidate_selector", books | {"hidden_projection": (rank, hidden)})
    for index in range(config["num_hidden_layers"]):
        shapes |= under(f"layers/{index}", layer)
    return shapes
