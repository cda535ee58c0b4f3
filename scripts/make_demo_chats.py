"""Write the 64 short chats of `demo://chats`, whose replies all have one fixed format.

python scripts/make_demo_chats.py
"""

import itertools
import json
from pathlib import Path

FILE = Path(__file__).parents[1] / "runner/demo/chats/chats.jsonl"
DEVICES = ("printer", "laptop", "router", "phone", "monitor", "keyboard", "camera", "tablet")
COMPLAINTS = (
    "My {} will not turn on.",
    "The {} keeps making a strange noise.",
    "Can you help? I dropped my {} this morning.",
    "Why is the {} so slow today?",
    "I spilled coffee on the {}.",
    "Our new {} gets very hot after a few minutes.",
    "Hello, something is wrong with my {}.",
    "The {} in room four stopped working.",
)

if __name__ == "__main__":
    with FILE.open("w", encoding="utf-8") as file:
        for complaint, device in itertools.product(COMPLAINTS, DEVICES):
            reply = f"TICKET | device: {device} | status: open"
            messages = [{"role": "user", "content": complaint.format(device)}, {"role": "assistant", "content": reply}]
            print(json.dumps({"messages": messages}), file=file)
