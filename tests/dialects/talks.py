"""One conversation in each dialect, held as an application would hold it with the real package."""

import json
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from operator import eq

import anthropic
import openai

BLOCK = 16


def _client(package, client_type, url, key):
    """It checks each reply against the package's own types."""
    http = package.DefaultHttpxClient(trust_env=False)
    options = {"max_retries": 0, "timeout": 300, "_strict_response_validation": True}
    return client_type(base_url=url, api_key=key, http_client=http, **options)


def openai_client(cluster, key="sk-acme"):
    return _client(openai, openai.OpenAI, f"{cluster.url}/v1", key)


def anthropic_client(cluster, key="sk-acme"):
    return _client(anthropic, anthropic.Anthropic, cluster.url, key)


@dataclass
class Turn:
    """What is compared must be the same in every dialect."""

    prompt: list[int]
    tokens: list[int]
    reasoning: str
    text: str
    calls: list[tuple[str, str, dict]]
    fingerprint: str
    cached: int = field(compare=False)
    trace: dict = field(compare=False)


class Talk:
    """`tools` are functions as a chat describes them. `options` go in every request's body."""

    def __init__(self, cluster, system, tools, *, stream, model="tiny", **options):
        self.client = self.connect(cluster)
        self.system, self.tools, self.history = system, tools, []
        self.stream, self.model, self.options = stream, model, options

    connect = staticmethod(openai_client)

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def reply(self, *, must_call=False, **options):
        return self._reply(must_call, self.options | options | {"return_token_ids": True})

    def close(self):
        self.client.close()


class Chat(Talk):
    def give(self, results):
        for call_id, text in results:
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": text})

    def _reply(self, must_call, options):
        request = {
            "model": self.model,
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "tool_choice": "required" if must_call else "auto",
            "max_tokens": 400,
            "extra_body": options,
        }
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            create = self.client.chat.completions.create
            chunks = list(create(**request, stream=True, stream_options=usage))
            for chunk in chunks:
                state.handle_chunk(chunk)
            message = state.current_completion_snapshot.choices[0].message
        else:
            chunks = [self.client.chat.completions.create(**request)]
            message = chunks[0].choices[0].message
        self.history.append(message)
        calls = message.tool_calls or []
        return Turn(
            chunks[0].prompt_token_ids,
            [token for chunk in chunks for choice in chunk.choices for token in choice.token_ids],
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.id, call.function.name, json.loads(call.function.arguments)) for call in calls],
            chunks[-1].system_fingerprint,
            chunks[-1].usage.prompt_tokens_details.cached_tokens,
            chunks[-1].kvrelay,
        )


class Responses(Talk):
    """Sends every earlier item again."""

    previous = openai.omit

    def give(self, results):
        for call_id, text in results:
            self.history.append(
                {"type": "function_call_output", "call_id": call_id, "output": text}
            )

    def remember(self, response):
        self.history += response.output

    def _reply(self, must_call, options):
        request = {
            "model": self.model,
            "instructions": self.system,
            "input": self.history,
            "previous_response_id": self.previous,
            "tools": [{"type": "function", **tool} for tool in self.tools],
            "tool_choice": "required" if must_call else "auto",
            "max_output_tokens": 400,
            "extra_body": options,
        }
        if self.stream:
            with self.client.responses.stream(**request) as stream:
                events = list(stream)
            response = events[-1].response
            text = "".join(e.delta for e in events if e.type == "response.output_text.delta")
            assert text == response.output_text
        else:
            response = self.client.responses.create(**request)
        self.remember(response)
        thoughts = [item.content[0].text for item in response.output if item.type == "reasoning"]
        calls = [item for item in response.output if item.type == "function_call"]
        assert response.usage.input_tokens == len(response.kvrelay["prompt_token_ids"])
        return Turn(
            response.kvrelay["prompt_token_ids"],
            response.kvrelay["token_ids"],
            "".join(thoughts),
            response.output_text,
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            response.system_fingerprint,
            response.usage.input_tokens_details.cached_tokens,
            response.kvrelay,
        )


class ChainedResponses(Responses):
    def remember(self, response):
        self.history, self.previous = [], response.id


class ReferencedResponses(Responses):
    def remember(self, response):
        self.history += [{"type": "item_reference", "id": item.id} for item in response.output]


class Messages(Talk):
    connect = staticmethod(anthropic_client)

    def give(self, results):
        blocks = [
            {"type": "tool_result", "tool_use_id": call_id, "content": text}
            for call_id, text in results
        ]
        self.history.append({"role": "user", "content": blocks})

    def _reply(self, must_call, options):
        tools = [dict(tool) for tool in self.tools]
        for tool in tools:
            tool["input_schema"] = tool.pop("parameters")
        request = {
            "model": self.model,
            "system": [{"type": "text", "text": self.system}],
            "messages": self.history,
            "tools": tools,
            "tool_choice": {"type": "any" if must_call else "auto"},
            "max_tokens": 400,
            "extra_body": options,
        }
        if self.stream:
            with self.client.messages.stream(**request) as stream:
                (ending,) = [event for event in stream if event.type == "message_delta"]
                message = stream.get_final_message()
        else:
            ending = message = self.client.messages.create(**request)
        self.history.append({"role": "assistant", "content": message.content})
        blocks, usage = message.content, message.usage
        prompt = ending.kvrelay["prompt_token_ids"]
        assert usage.input_tokens + usage.cache_read_input_tokens == len(prompt)
        return Turn(
            prompt,
            ending.kvrelay["token_ids"],
            "".join(block.thinking for block in blocks if block.type == "thinking"),
            "".join(block.text for block in blocks if block.type == "text"),
            [(block.id, block.name, block.input) for block in blocks if block.type == "tool_use"],
            ending.system_fingerprint,
            usage.cache_read_input_tokens,
            ending.kvrelay,
        )


TALKS = (Chat, Responses, ChainedResponses, ReferencedResponses, Messages)


def computed(turn):
    """By the workers' own counts, which must agree with the usage."""
    count = turn.trace["prefilled_tokens"] + turn.trace["decode_prompt_tokens"]
    assert (count, turn.trace["fallbacks"]) == (len(turn.prompt) - turn.cached, 0)
    return count


def assert_only_new_tokens_are_computed(turns):
    """Returns, for each later turn, how many tokens of the last reply it had in another form."""
    assert computed(turns[0]) == len(turns[0].prompt)
    rewritten = []
    for before, turn in pairwise(turns):
        # A reply's last token was sampled, but never went through the model.
        known = before.prompt + before.tokens[:-1]
        shared = len(list(takewhile(bool, map(eq, known, turn.prompt))))
        assert shared >= len(before.prompt)
        assert computed(turn) == len(turn.prompt) - shared // BLOCK * BLOCK
        rewritten.append(len(known) - shared)
    return rewritten
