"""Audio: Whisper is fine-tuned, then detects the language, decodes with beams and transcribes."""

import torch
import whisper
from whisper.model import ModelDimensions, Whisper
from whisper.tokenizer import get_tokenizer

PACKAGES = ["openai-whisper"]


def run():
    model = Whisper(ModelDimensions(80, 1500, 8, 1, 1, 51865, 24, 8, 1, 2))
    # Whisper leaves the positions uninitialised, for a checkpoint to fill.
    torch.nn.init.normal_(model.decoder.positional_embedding, std=0.02)
    model.encoder.requires_grad_(False)
    tokenizer = get_tokenizer(True, language="en", task="transcribe")
    audio = torch.sin(0.1 * torch.arange(32000)) + 0.1 * torch.randn(32000)
    mel = whisper.log_mel_spectrogram(whisper.pad_or_trim(audio))
    text = [
        tokenizer.timestamp_begin,
        *tokenizer.encode(" hello there"),
        tokenizer.timestamp_begin + 90,
    ]
    tokens = torch.tensor([[*tokenizer.sot_sequence, *text, tokenizer.eot]])
    optimizer = torch.optim.AdamW(model.decoder.parameters(), lr=5e-2)
    with torch.no_grad():
        features = model.embed_audio(mel[None])
    losses = []
    for _ in range(25):
        logits = model.logits(tokens[:, :-1], features)
        loss = torch.nn.functional.cross_entropy(logits[0], tokens[0, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    _, languages = model.eval().detect_language(mel)
    decoded = whisper.decode(model, mel, whisper.DecodingOptions(beam_size=2, fp16=False))
    transcript = model.transcribe(audio, fp16=False, temperature=(0.0, 0.4), word_timestamps=True)
    return losses, languages, decoded.tokens, decoded.avg_logprob, transcript, model.state_dict()
