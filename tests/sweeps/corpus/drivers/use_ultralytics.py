"""Vision: Ultralytics trains a narrow YOLO detector on rectangles, validates it and predicts."""

import os
import shutil
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_CONFIG_DIR=str(Path.cwd()))

import matplotlib
import numpy as np
from PIL import Image
from ultralytics import YOLO, settings
from ultralytics.nn.tasks import yaml_model_load
from ultralytics.utils import USER_CONFIG_DIR, YAML

PACKAGES = ["ultralytics-opencv-headless"]


def run():
    settings.update(sync=False, runs_dir="runs", datasets_dir=".", weights_dir="weights")
    # Without a font of this name, the library downloads one.
    font = Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
    shutil.copy(font, USER_CONFIG_DIR / "Arial.ttf")
    Path("images").mkdir()
    Path("labels").mkdir()
    for n, (x, y) in enumerate(np.random.randint(16, 48, (16, 2))):
        pixels = np.random.randint(60, size=(64, 64, 3), dtype=np.uint8)
        if n % 8:  # The others are background images.
            pixels[y - 12 : y + 12, x - 16 : x + 16, n % 2] = 255
            Path(f"labels/{n}.txt").write_text(f"{n % 2} {x / 64} {y / 64} 0.5 0.375")
        Image.fromarray(pixels).save(f"images/{n}.png")
    YAML.save("data.yaml", {"train": "images", "val": "images", "names": ["red", "green"]})
    narrow = {"scales": {"n": [0.33, 0.0625, 512]}}
    YAML.save("narrow.yaml", yaml_model_load("yolov8n.yaml") | narrow)
    model = YOLO("narrow.yaml")
    options = {"data": "data.yaml", "imgsz": 64, "batch": 4, "device": "cpu", "plots": False}
    model.train(epochs=7, nbs=4, close_mosaic=2, pretrained=False, **options)
    scores = model.val(**options).results_dict
    found = model.predict("images/1.png", conf=0.001)[0].boxes.data
    return scores, found, model.model.state_dict()
