"""The kernels that vLLM's CPU model runner calls, in plain PyTorch. They sample greedily, and know no drafts."""

import torch
from vllm import _cpu_ops

KERNELS = []


def kernel(function):
    KERNELS.append(function)
    return function


def install():
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    for function in KERNELS:
        setattr(_cpu_ops, function.__name__, function)


def requests(rows, starts):
    """For each request of a batch: its place there, its row in the runner's state, and the bounds of its tokens."""
    starts = starts.tolist()
    return [(place, row, starts[place], starts[place + 1]) for place, row in enumerate(rows.tolist()) if row >= 0]


@kernel
def gather_block_table_cpu(table, out, rows, counts, padded):
    for place, row in enumerate(rows.tolist()):
        out[place, : counts[row]] = table[row, : counts[row]]


@kernel
def compute_slot_mapping_cpu(table, slots, rows, starts, positions, block_size, enabled, padding):
    slots.fill_(padding)
    for _, row, start, end in requests(rows, starts) if enabled else ():
        blocks = table[row, positions[start:end] // block_size].long()
        slots[start:end] = blocks * block_size + positions[start:end] % block_size


@kernel
def prepare_prefill_inputs_cpu(inputs, following, rows, starts, tokens, prompt_lengths, computed):
    for _, row, start, end in requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[start:end] = tokens[row, computed[row] : computed[row] + end - start]


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    lengths.zero_()
    for place, row, start, end in requests(rows, starts):
        lengths[place] = computed[row] + end - start
        positions[start:end] = torch.arange(end - start) + computed[row]


@kernel
def combine_sampled_and_draft_tokens_cpu(inputs, rows, last_sampled, starts, lengths, prompt_lengths, *_):
    for place, row, _, end in requests(rows, starts):
        if lengths[place] > prompt_lengths[row]:
            inputs[end - 1] = last_sampled[row].item()
    return starts[1 : len(rows) + 1].long() - 1


@kernel
def post_update_cpu(rows, computed, last_sampled, bins, sampled, counts, rejected, starts, tokens, totals):
    for place, row, start, end in requests(rows, starts):
        if counts[place]:
            last_sampled[row] = tokens[row, totals[row]] = sampled[place, 0].item()
            totals[row] += 1
        computed[row] += end - start - rejected[place]


@kernel
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *_, **__):
    tokens = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[tokens] // key_cache.shape[2], slots[tokens] % key_cache.shape[2]
    key_cache[blocks, :, places], value_cache[blocks, :, places] = keys[tokens], values[tokens]


@kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, sliding_window, block_table, **_
):
    for place, _, start, end in requests(torch.arange(len(seq_lens)), query_start_loc):
        length = int(seq_lens[place])
        blocks = block_table[place, : -(-length // key_cache.shape[2])].long()
        # Blocks before the window hold anything, and masking does not stop a NaN.
        keys, values = (
            it[blocks].transpose(0, 1).flatten(1, 2)[:, :length].nan_to_num() for it in (key_cache, value_cache)
        )
        distance = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        mask = (distance >= 0) & (distance < (sliding_window if sliding_window > 0 else length))
        queries = query[start:end].transpose(0, 1)
        attended = torch.nn.functional.scaled_dot_product_attention(
            queries[None], keys[None], values[None], mask, scale=scale, enable_gqa=True
        )
        output[start:end] = attended[0].transpose(0, 1)


@kernel
def mla_decode_kvcache_cpu(out, queries, cache, scale, block_table, lengths):
    for place, length in enumerate(lengths.tolist()):
        latents = cache[block_table[place, : -(-length // cache.shape[1])].long()].flatten(0, 1)[:length]
        out[place] = (queries[place] @ latents.T * scale).softmax(-1) @ latents[:, : out.shape[-1]]


@kernel
def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, slots, *_):
    assert (bias, activation) == (None, None)
    window = torch.cat([states[slots.long()], inputs.unsqueeze(-1)], dim=-1)
    states[slots.long()] = window[..., 1:]
    return (window * weight).sum(-1)
