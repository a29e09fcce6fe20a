"""Running the file with nothing but onnxruntime: python bare_session.py MODEL IMAGE"""

import json
import os
import sys

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime sends usage events unless told not to

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
names = json.loads(session.get_modelmeta().custom_metadata_map["names"])

frame = np.asarray(ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB"))  # any size; no resizing
feed = {"images": frame[None], "conf": np.array(0.25, np.float32), "iou": np.array(0.45, np.float32)}
boxes, scores, class_ids, count = session.run(["boxes", "scores", "class_ids", "count"], feed)
for row in range(count[0]):  # the rows past `count` are padding
    print(names[class_ids[0, row]], f"{scores[0, row]:.2f}", *boxes[0, row].round().astype(int))
