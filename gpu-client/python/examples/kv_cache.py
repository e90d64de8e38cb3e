"""Offloads the KV cache of a prompt, restores it in a later session, and generates the same tokens from it."""

import argparse
import hashlib

import torch
import transformers

import forebay

PAGE_TOKENS, PAGES = 16, 6

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2")
parser.add_argument("--random", action="store_true", help="use a small model with random weights, and no download")
args = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
if args.random:
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1000, initializer_range=0.2, **sizes))
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
model.to(device).eval().requires_grad_(False)
prompt = torch.randint(1000, (1, PAGES * PAGE_TOKENS + 1), device=device)

# A block's hash covers all tokens up to its end, so prompts share the blocks of a common prefix.
ends = range(PAGE_TOKENS, prompt.shape[1], PAGE_TOKENS)
hashes = [hashlib.sha256(prompt[0, :end].cpu().numpy()).digest() for end in ends]


def to_pages(states):
    """[1, heads, tokens, width] becomes [pages, heads, a page's tokens, width]."""
    return states[0].unflatten(1, (PAGES, PAGE_TOKENS)).transpose(0, 1).contiguous()


def generate(caches):
    past = transformers.DynamicCache()
    states = [pages.transpose(0, 1).flatten(1, 2)[None] for pages in caches]
    for layer, (keys, values) in enumerate(zip(states[::2], states[1::2], strict=True)):
        past.update(keys, values, layer)
    settings = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": 0, "attention_mask": torch.ones_like(prompt)}
    return model.generate(prompt, past_key_values=past, **settings)[0, prompt.shape[1] :].tolist()


layers = model(prompt[:, :-1], use_cache=True).past_key_values.layers
caches = [to_pages(states) for layer in layers for states in (layer.keys, layer.values)]
expected, name = generate(caches), "random" if args.random else args.model

with forebay.loopback() as service:
    with service.attach(device=device) as client:
        client.kv_store("data", caches, model=name).put(hashes, range(PAGES)).wait()

    for pages in caches:
        pages.zero_()
    assert generate(caches) != expected

    with service.attach(device=device) as client:
        store = client.kv_store("data", caches, model=name)
        assert store.lookup(hashes) == PAGES
        store.get(hashes, range(PAGES)).wait()

assert generate(caches) == expected
print(f"restored {PAGES} blocks of {store.block_bytes} bytes on {device}, and generated the same tokens: {expected}")
