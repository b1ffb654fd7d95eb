"""Audio: SpeechBrain's Brain trains an ECAPA-TDNN to tell speakers apart, and evaluates it."""

import os

os.environ["HF_HUB_OFFLINE"] = "1"

import speechbrain as sb
import torch
from speechbrain.dataio.dataset import DynamicItemDataset
from speechbrain.lobes.features import Fbank
from speechbrain.lobes.models.ECAPA_TDNN import ECAPA_TDNN, Classifier
from speechbrain.nnet import losses
from speechbrain.processing.features import InputNormalization
from speechbrain.utils.metric_stats import MetricStats

PACKAGES = ["speechbrain"]


class SpeakerBrain(sb.Brain):
    def compute_forward(self, batch, stage):
        waves, lengths = batch.wave
        features = self.modules.normalize(self.modules.features(waves), lengths)
        return self.modules.classifier(self.modules.encoder(features, lengths))

    def compute_objectives(self, predictions, batch, stage):
        speakers = batch.speaker.data
        if stage != sb.Stage.TRAIN:
            self.errors.append(batch.id, predictions, speakers)
        return self.hparams.criterion(predictions, speakers)

    def on_stage_start(self, stage, epoch=None):
        self.errors = MetricStats(
            lambda *both: losses.classification_error(*both, reduction="batch")
        )

    def on_stage_end(self, stage, stage_loss, epoch=None):
        self.hparams.history.append(stage_loss)
        if stage != sb.Stage.TRAIN:
            self.hparams.history.append(self.errors.summarize("average"))


def run():
    clips = {}
    for n in range(20):
        tone = torch.sin(0.2 * (1 + n % 4) * torch.arange(2400 + 80 * n))
        clips[str(n)] = {"wave": tone + torch.randn_like(tone), "speaker": torch.tensor([n % 4])}
    data = DynamicItemDataset(clips, output_keys=["id", "wave", "speaker"])
    sizes = {"attention_channels": 8, "res2net_scale": 2, "se_channels": 4, "lin_neurons": 8}
    modules = {
        "features": Fbank(n_mels=16),
        "normalize": InputNormalization(norm_type="sentence", std_norm=False),
        "encoder": ECAPA_TDNN(16, channels=[8, 8, 8, 8, 24], **sizes),
        "classifier": Classifier(8, lin_neurons=8, out_neurons=4),
    }
    criterion, history = losses.LogSoftmaxWrapper(losses.AdditiveAngularMargin(0.2, 30)), []
    brain = SpeakerBrain(
        modules,
        lambda parameters: torch.optim.Adam(parameters, 3e-3),
        {"criterion": criterion, "history": history},
        {"device": "cpu"},
    )
    loading = {"batch_size": 4}
    brain.fit(range(5), data, data, train_loader_kwargs=loading, valid_loader_kwargs=loading)
    brain.evaluate(data, test_loader_kwargs=loading)
    return history, brain.modules.state_dict()
