"""Implementations of `VlmClient`, for a local model and for a server."""

from base64 import b64encode
from typing import Any

import cv2

from la3d.utils.arrays import Array
from la3d.utils.report import FatalError

SAMPLING_TEMPERATURE = 0.7
MAX_RESPONSE_TOKENS = 60


class LocalVlmClient:
    """Runs a `transformers` image-text `model` with its `processor`."""

    def __init__(self, model: Any, processor: Any) -> None:
        self._model = model
        self._processor = processor

    def __call__(self, image: Array, prompt: str, seed: int | None) -> str:
        import torch

        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        inputs = self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        sampling = {} if seed is None else {"temperature": SAMPLING_TEMPERATURE}
        torch.manual_seed(seed or 0)
        output = self._model.generate(
            **inputs, max_new_tokens=MAX_RESPONSE_TOKENS, do_sample=bool(sampling), **sampling
        )
        response_tokens = output[0, inputs["input_ids"].shape[1] :]
        return str(self._processor.decode(response_tokens, skip_special_tokens=True))


class OpenAiVlmClient:
    """Calls `model` at the OpenAI-compatible base `url`. A failed request raises FatalError."""

    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        import openai

        # By default, the client would send the user's OpenAI credentials to any server.
        omitted_headers = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        self._client: Any = openai.OpenAI(
            base_url=url,
            api_key=api_key or "none",
            default_headers=omitted_headers,  # type: ignore[arg-type]
            max_retries=4,
        )
        self._url = url
        self._model = model
        self._api_error_type = openai.OpenAIError

    def __call__(self, image: Array, prompt: str, seed: int | None) -> str:
        jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))[1].tobytes()
        image_url = {"url": f"data:image/jpeg;base64,{b64encode(jpeg).decode()}"}
        content = [{"type": "image_url", "image_url": image_url}, {"type": "text", "text": prompt}]
        try:
            completion = self._client.chat.completions.create(
                model=self._model,
                messages=[{"role": "user", "content": content}],
                max_tokens=MAX_RESPONSE_TOKENS,
                temperature=0 if seed is None else SAMPLING_TEMPERATURE,
                seed=seed or 0,
            )
            return completion.choices[0].message.content or ""
        except (self._api_error_type, AttributeError, TypeError, IndexError) as error:
            raise FatalError(f"{self._url} returned no chat completion: {error}") from error
