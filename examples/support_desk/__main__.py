"""A support desk on the web. Start it with `make support-desk`. It needs no API key."""

import argparse
from pathlib import Path

import uvicorn
from app import create_app
from demo_model import demo_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--data", type=Path, default=Path("support-desk-data"), help="its folder")
parser.add_argument("--model", help="a real model, such as openai:gpt-5.4")
options = parser.parse_args()

options.data.mkdir(parents=True, exist_ok=True)
app = create_app(options.data, options.model or demo_model)
uvicorn.run(app, host="127.0.0.1", port=options.port, ws_max_size=100_000)
