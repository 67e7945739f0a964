"""What the tests of the chat routes share."""

import base64

import openai
from support import encoded


def client_of(server, api_key="none"):
    return openai.OpenAI(base_url=f"{server.base_url}/v1", api_key=api_key, max_retries=0)


def shown(picture):
    url = (
        picture if isinstance(picture, str) else "data:image/png;base64," + base64.b64encode(encoded(picture)).decode()
    )
    return {"type": "image_url", "image_url": {"url": url}}


def asking(question, *pictures):
    return {"role": "user", "content": [*map(shown, pictures), {"type": "text", "text": question}]}
