"""Language: an encoder and decoder from x-transformers learn to copy padded texts, and generate."""

import torch
from x_transformers import XTransformer

PACKAGES = ["x-transformers"]


def run():
    model = XTransformer(
        dim=32,
        tie_token_emb=True,
        enc_num_tokens=18,
        enc_depth=1,
        enc_heads=2,
        enc_max_seq_len=8,
        enc_rel_pos_bias=True,
        enc_ff_glu=True,
        dec_num_tokens=18,
        dec_depth=2,
        dec_heads=2,
        dec_max_seq_len=9,
        dec_rotary_pos_emb=True,
        dec_use_rmsnorm=True,
        dec_attn_flash=True,
        dec_attn_dropout=0.1,
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start, results = torch.ones(8, 1, dtype=torch.long), []
    for step in range(1, 31):
        model.train()
        source = torch.randint(2, 18, (8, 8))
        mask = torch.arange(8) < torch.randint(4, 9, (8, 1))
        target = torch.cat([start, source.masked_fill(~mask, -100)], dim=1)
        loss = model(source, target, mask=mask)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        results.append(loss.item())
        if step % 15 == 0:
            results.append(model.eval().generate(source, start, 8, mask=mask).tolist())
    return results, model.state_dict()
