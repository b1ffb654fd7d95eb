"""Fine-tuning: an accelerate loop with bfloat16, accumulation, a checkpoint and evaluation."""

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

PACKAGES = ["accelerate"]


def run():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), encoder, nn.Flatten(), nn.Linear(96, 2))
    model[0].requires_grad_(False)
    tokens = torch.randint(20, (100, 6))
    data = TensorDataset(tokens, (tokens[:, 0] > 9).long())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=28)
    model, optimizer, training, validation, schedule = accelerator.prepare(
        model, optimizer, DataLoader(data, 8, shuffle=True), DataLoader(data, 32), schedule
    )
    history = []
    for epoch in range(4):
        model.train()
        total = 0
        for inputs, labels in training:
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(inputs), labels)
                total += loss.detach().float()
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
        model.eval()
        correct = 0
        for inputs, labels in validation:
            with torch.no_grad():
                predicted = model(inputs).argmax(-1)
            predicted, labels = accelerator.gather_for_metrics((predicted, labels))
            correct += (predicted == labels).sum().item()
        history.append((total.item() / len(training), correct))
        accelerator.save_state(f"epoch_{epoch}")
        if epoch == 1:
            accelerator.load_state("epoch_1")
    accelerator.end_training()
    return history, accelerator.get_state_dict(model)
