"""Language: a BiLSTM tagger with pytorch-crf's loss and Viterbi decoding, on padded batches."""

import torch
from torch import nn
from torchcrf import CRF

PACKAGES = ["pytorch-crf"]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(40, 12, padding_idx=0)
        self.lstm = nn.LSTM(12, 8, batch_first=True, bidirectional=True)
        self.emissions = nn.Linear(16, 5)
        self.crf = CRF(5, batch_first=True)

    def forward(self, tokens):
        return self.emissions(self.lstm(self.embedding(tokens))[0])


def run():
    model = Tagger()
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(25):
        sentences = [torch.randint(1, 40, (length,)) for length in torch.randint(2, 12, (6,))]
        tokens = nn.utils.rnn.pad_sequence(sentences, batch_first=True)
        loss = -model.crf(model(tokens), tokens % 5, mask=tokens != 0, reduction="token_mean")
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        tags = model.crf.decode(model.eval()(tokens), mask=tokens != 0)
    return losses, tags, model.state_dict()
