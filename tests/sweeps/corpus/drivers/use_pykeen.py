"""Graphs: PyKEEN's pipeline for knowledge graph embeddings, with filtered ranking."""

import os

os.environ["PYSTOW_HOME"] = "data"  # importing PyKEEN makes folders there

import numpy as np
from pykeen.pipeline import pipeline
from pykeen.predict import predict_target
from pykeen.triples import TriplesFactory

PACKAGES = ["pykeen"]


def run():
    triples = np.unique(np.random.randint([20, 3, 20], size=(200, 3)), axis=0).astype(str)
    training, testing = TriplesFactory.from_labeled_triples(triples).split(0.8, random_state=0)
    results = []
    for model, loop, size in (
        ("TransE", "sLCWA", 32),
        ("RotatE", "sLCWA", 32),
        ("TuckER", "LCWA", 12),
    ):
        result = pipeline(
            training=training,
            testing=testing,
            model=model,
            model_kwargs={"embedding_dim": 8},
            training_loop=loop,
            training_kwargs={"num_epochs": 6, "batch_size": size},
            random_seed=0,
            device="cpu",
        )
        tails = predict_target(result.model, head="1", relation="0", triples_factory=training)
        ranks = [result.get_metric(name) for name in ("hits@10", "mrr")]
        results.append((result.losses, ranks, tails.df.score.tolist(), result.model.state_dict()))
    return results
