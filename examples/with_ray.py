"""Encodes a folder into shards on Ray, and then serves two replicas: python examples/with_ray.py BUNDLE FOLDER OUT"""

import sys
from pathlib import Path

import ray
from ray import serve

from visionbridge.serving.client import Client
from visionbridge.serving.ray_data import encode_folder
from visionbridge.serving.ray_serve import deployment

bundle, folder, out = sys.argv[1:]
ray.init(include_dashboard=False)
print(encode_folder(bundle, folder, out))

serve.run(deployment(bundle, replicas=2))
with Client("http://127.0.0.1:8000") as client:
    print(client.encode([Path(__file__).with_name("house.png")])[0].embeddings.shape)
serve.shutdown()
