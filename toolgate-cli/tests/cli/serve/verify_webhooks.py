"""Reads a JSON list of posts, and prints for each whether `standardwebhooks` takes it under the given secret."""

import json
import sys
from typing import TypedDict

from standardwebhooks import Webhook, WebhookVerificationError


class Post(TypedDict):
    headers: dict[str, str]
    body: str


def verifies(webhook: Webhook, post: Post) -> bool:
    try:
        webhook.verify(post["body"], post["headers"])
    except WebhookVerificationError:
        return False
    return True


posts: list[Post] = json.load(sys.stdin.buffer)
print(json.dumps([verifies(Webhook(sys.argv[1]), post) for post in posts]))
