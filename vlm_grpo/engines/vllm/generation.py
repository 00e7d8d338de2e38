"""The requests inside one vLLM engine: admits them from its folder, steps them, and leaves each group as it ends."""

import hashlib
import os
import pickle
import time
from collections import Counter
from typing import Any

from vllm import LLMEngine
from vllm.exceptions import VLLMClientError
from vllm.lora.request import LoRARequest

from vlm_grpo.engines.vllm.inputs import vllm_prompt
from vlm_grpo.engines.vllm.messages import ADAPTER_ID, BEAT_SECONDS, Folder, Request
from vlm_grpo.engines.vllm.sampling import completions_of, sampling_params
from vlm_grpo.errors import EngineError

ADMISSION_SECONDS = 0.05  # of preprocessing images, after which the running requests get their next token


class Generation:
    def __init__(self, engine: LLMEngine, folder: Folder) -> None:
        self.engine, self.folder = engine, folder
        # The workers hold the adapter already, so its path is never read.
        self.adapter = LoRARequest("policy", ADAPTER_ID, os.devnull) if engine.vllm_config.lora_config else None
        self.open: dict[str, Request] = {}
        self.salt: str | None = None  # keeps requests out of the caches that other weights have filled
        self._work = folder.work()
        self._looked, self._seen = time.monotonic(), (0, 0)

    def run(self) -> None:
        """Every request in the folder, as one batch, so that the result does not depend on timing."""
        with self._work.busy():
            for name, request in self.folder.take("request"):
                self._add(name, request)
        while self.open:
            with self._work.busy():
                self._step()

    def advance(self) -> None:
        """Admit the next few requests, and draw one more token for each completion."""
        if not self.open and not self.folder.names("request"):
            self._work.beat()
            return
        with self._work.busy():
            until = time.monotonic() + ADMISSION_SECONDS
            for name, request in self.folder.take("request"):
                self._add(name, request)
                if time.monotonic() > until:
                    break
            self._step()

    def drain(self) -> None:
        """vLLM schedules a step ahead. That step must end first, or its tokens would get the new weights' stamp."""
        self.engine.sleep(level=0, mode="keep")
        while self.engine.engine_core.engine_core.batch_queue:
            self._step()
        self.engine.wake_up(["scheduling"])

    def resume(self, salt: str, recompute: bool) -> None:
        """Under a new `salt`, the weights are new. With `recompute`, running requests drop what the old ones cached."""
        renewed, self.salt = salt != self.salt, salt
        if renewed and (recompute or not self.open):
            self.forget()
        elif renewed:
            for name in self._not_begun():
                self.engine.abort_request([name])
                self._add(name, self.open[name])
        self._work.beat()

    def forget(self) -> None:
        if not self.engine.reset_prefix_cache(reset_running_requests=True):
            raise RuntimeError("vLLM could not reset its prefix cache")
        self.engine.reset_encoder_cache()

    def _add(self, name: str, request: Request) -> None:
        sampling, config = request.sampling, self.engine.model_config
        if len(request.ids) + sampling.max_tokens > config.max_model_len:
            raise EngineError(
                f"cannot take {request.origin}: {len(request.ids):,} prompt tokens and up to {sampling.max_tokens:,} "
                f"more are over its context of {config.max_model_len:,}. Raise vllm_max_model_length, or lower "
                "max_completion_length"
            )
        try:
            [rendered] = self.engine.renderer.render_cmpl([salted(vllm_prompt(request), self.salt)])
            _check_ids(request, list(rendered["prompt_token_ids"]))
            params = sampling_params(request, config.return_sampling_mask)
            self.engine.add_request(name, rendered, params, lora_request=self.adapter)
        except (VLLMClientError, ValueError) as error:
            raise EngineError(f"cannot take {request.origin}: {str(error).rstrip('.')}") from error
        self.open[name] = request
        self._work.running = len(self.open)
        self._work.beat()

    def _step(self) -> None:
        for output in self.engine.step():
            name = output.request_id
            self.folder.put("group", name, completions_of(output, self.open.pop(name).sampling))
            self._work.running = len(self.open)
        self._work.steps += 1
        # Only new tokens are progress: a scheduler that is stuck still steps.
        if time.monotonic() - self._looked > BEAT_SECONDS:
            states = self.engine.output_processor.request_states.values()
            now = (len(states), sum(state.detokenizer.num_output_tokens() for state in states))
            if now != self._seen:
                self._work.beat()
            self._looked, self._seen = time.monotonic(), now

    def _not_begun(self) -> list[str]:
        """The groups that have no token yet. They count as new, and so may not use the old caches."""
        states = self.engine.output_processor.request_states.values()
        waiting = Counter(state.external_req_id for state in states if state.is_prefilling)
        samplings = {name: request.sampling for name, request in self.open.items()}
        return [name for name, each in samplings.items() if waiting[name] == (each.n if each.temperature else 1)]


def salted(prompt: dict[str, Any], salt: str | None) -> dict[str, Any]:
    """vLLM's salt covers its prefix cache. Its cache of image features goes by the names that we give them."""
    if salt is None:
        return prompt
    names = {
        kind: [f"{salt}-{hashlib.sha256(pickle.dumps(item)).hexdigest()}" for item in items]
        for kind, items in prompt.get("multi_modal_data", {}).items()
    }
    return prompt | {"cache_salt": salt} | ({"multi_modal_uuids": names} if names else {})


def _check_ids(request: Request, ids: list[int]) -> None:
    if ids != request.ids:
        common = len(os.path.commonprefix([ids, request.ids]))
        raise EngineError(
            f"reads {request.origin} as {len(ids):,} tokens and the trainer as {len(request.ids):,}, which differ "
            f"from token {common} on. Take image options out of vllm_engine_kwargs, or pass --use_vllm false"
        )
