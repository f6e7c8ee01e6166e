"""Gets replies from a server such as vLLM, SGLang, NIM or llama.cpp, which applies its own chat template."""

from collections import Counter
from collections.abc import Mapping

from nemo_mwpo.data.formats.messages import with_system_prompt
from nemo_mwpo.data.settings import DataSettings
from nemo_mwpo.errors import UserError
from nemo_mwpo.json_type import Json
from nemo_mwpo.replies.asking import ask_all
from nemo_mwpo.replies.endpoint import Endpoint, NoAnswer, without_nulls
from nemo_mwpo.replies.files import PLAIN_TEXT, turns_of
from nemo_mwpo.replies.generating.prompts import Prompt, read_prompts
from nemo_mwpo.replies.generating.replying import Request
from nemo_mwpo.replies.generating.sampling import Sampling
from nemo_mwpo.replies.journal import Journal

_SEEDS = 2**31  # Every server takes a seed below this.


class ServedModel:
    """Asks for each sample by itself, since not every server has ``n``. Their prefix caches share the prompt."""

    def __init__(self, endpoint: Endpoint, name: str, fields: Json, data: DataSettings) -> None:
        """``fields`` go into each request. A null takes one out."""
        if data.chat_template or data.add_bos:
            raise UserError("An endpoint applies its own template, so data.chat_template and add_bos would do nothing.")
        self.endpoint, self.name, self.fields, self.data = endpoint, name, fields, data

    def read_prompts(self, name: str) -> list[Prompt]:
        prompts = read_prompts(name, self.data)
        if any(prompt.row.get(PLAIN_TEXT) for prompt in prompts):
            raise UserError(
                f"{name} has plain strings, which a chat endpoint cannot continue. If they are questions, set "
                "data.wrap_in_chat=true."
            )
        return prompts

    def identity(self) -> object:
        return self.endpoint.url.url, self.name, self.fields, self.data.system_prompt, self.data.chat_template_kwargs

    def generate(self, requests: Mapping[str, Request], sampling: Sampling, journal: Journal) -> Counter[str]:
        def ask(key: str) -> None:
            answer = self.endpoint.ask(self._body(requests[key], sampling))
            if answer.calls_tools:
                raise NoAnswer("the reply calls a tool, which the file of replies cannot hold")
            reasoning = {"reasoning": answer.reasoning} if answer.reasoning else {}
            journal.add(
                {key: {"output": answer.text, "tokens": answer.tokens, "stopped": not answer.is_cut} | reasoning}
            )

        failures = ask_all(self.endpoint, list(requests), ask, lambda: bool(journal.entries), "reply")
        return Counter(map(str, failures.values()))

    def _body(self, request: Request, sampling: Sampling) -> Json:
        row = request.prompt.row
        body = {
            "model": self.name,
            "messages": with_system_prompt(turns_of(row), self.data.system_prompt),
            "tools": row.get("tools"),
            "chat_template_kwargs": self.data.chat_template_kwargs | row.get("chat_template_kwargs", {}) or None,
            "max_tokens": sampling.max_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": request.seed % _SEEDS,
        }
        return without_nulls(body | self.fields)
