"""Fine-tuning: SetFit's few-shot trainer, for a sentence encoder and then a differentiable head."""

import os
import random

os.environ["HF_HUB_OFFLINE"] = "1"

import setfit
import transformers
from datasets import Dataset
from sentence_transformers import SentenceTransformer

PACKAGES = ["setfit"]


def accuracy(predicted, labels):
    return {
        "accuracy": sum(int(a) == b for a, b in zip(predicted, labels, strict=True)) / len(labels)
    }


def run():
    words = [f"w{n}" for n in range(27)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained("bert")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    config = transformers.BertConfig(num_attention_heads=2, **sizes)
    transformers.BertModel(config).save_pretrained("bert")
    body = SentenceTransformer("bert", device="cpu")
    model = setfit.SetFitModel(body, setfit.SetFitHead(32, 3, device="cpu"))
    labels = [n % 3 for n in range(24)]
    texts = [" ".join(random.sample(words[label::3], random.randint(3, 6))) for label in labels]
    data = Dataset.from_dict({"text": texts, "label": labels})
    arguments = setfit.TrainingArguments(
        batch_size=(8, 4),
        num_epochs=(1, 3),
        num_iterations=3,
        body_learning_rate=1e-3,
        max_length=16,
        logging_steps=5,
        eval_strategy="epoch",
        report_to="none",
    )
    trainer = setfit.Trainer(model, arguments, data, data, metric=accuracy)
    trainer.train()
    return trainer.evaluate(), model.predict_proba(texts), body.state_dict()
