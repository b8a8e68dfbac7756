"""LoRA adapters with random weights, written by PEFT."""

import zlib


def adapt(base, folder, kind=None, vocabulary=None, config=None, spread=0.1, **settings):
    """Write an adapter for the checkpoint in `base`, seeded by its name. Returns PEFT's model.

    `kind` is transformers' class for the base, and `settings` are for a `LoraConfig`.
    """
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(zlib.crc32(folder.name.encode()))
    model = (kind or AutoModelForCausalLM).from_pretrained(base, dtype="float32")
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    peer = get_peft_model(model, config or LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    with torch.no_grad():
        for parameter in peer.parameters():
            if parameter.requires_grad:
                parameter += spread * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    return peer.eval()
