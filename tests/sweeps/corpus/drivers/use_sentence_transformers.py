"""Language: sentence-transformers' trainer, with two data sets and losses, and semantic search."""

import os
import random

os.environ["HF_HUB_OFFLINE"] = "1"

import sentence_transformers as sbert
import transformers
from datasets import Dataset
from sentence_transformers.sentence_transformer import evaluation, losses

PACKAGES = ["accelerate", "datasets", "sentence-transformers"]


def run():
    words = [f"w{n}" for n in range(59)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    transformers.BertTokenizer({token: n for n, token in enumerate(tokens)}).save_pretrained("bert")
    config = transformers.BertConfig(
        vocab_size=64,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    transformers.BertModel(config).save_pretrained("bert")
    model = sbert.SentenceTransformer("bert", device="cpu")
    first = [" ".join(random.sample(words, random.randint(4, 8))) for _ in range(32)]
    second = [" ".join(random.sample(text.split(), 3)) for text in first]
    scores = [3 / len(text.split()) for text in first]
    data = {
        "pairs": Dataset.from_dict({"anchor": first, "positive": second}),
        "scored": Dataset.from_dict({"first": first, "second": second, "score": scores}),
    }
    ranking = losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=4)
    criteria = {
        "pairs": losses.MatryoshkaLoss(model, ranking, [32, 16]),
        "scored": losses.CoSENTLoss(model),
    }
    arguments = sbert.SentenceTransformerTrainingArguments(
        "output",
        num_train_epochs=4,
        learning_rate=1e-3,
        warmup_steps=3,
        logging_steps=8,
        eval_strategy="epoch",
        report_to="none",
        use_cpu=True,
    )
    evaluator = evaluation.EmbeddingSimilarityEvaluator(first, second, scores)
    trainer = sbert.SentenceTransformerTrainer(
        model, arguments, data, eval_dataset=data, loss=criteria, evaluator=evaluator
    )
    loss = trainer.train().training_loss
    queries, corpus = (model.encode(texts, convert_to_tensor=True) for texts in (second, first))
    hits = sbert.util.semantic_search(queries, corpus, top_k=3)
    paraphrases = sbert.util.paraphrase_mining(model, first, top_k=3)
    return loss, evaluator(model), hits, paraphrases, model.state_dict()
