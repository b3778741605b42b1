"""`helm test`. A reply is not enough, since decode recomputes whatever KV it cannot get."""

import json
import os
import secrets
import sys

import kvrelay


def problem_of(client: kvrelay.Client, model: str | None, is_split: bool) -> str:
    try:
        # Long enough for prefill, and salted so that no cache has it.
        words = (client.tokenize("Once upon a time there was a relay.", model=model) * 320)[:320]
        reply = client.generate(words, model=model, max_tokens=8, cache_salt=secrets.token_hex(8))
    except kvrelay.Error as error:
        return str(error)
    print(reply.model, reply.trace, repr(reply.text), sep="\n", flush=True)
    if reply.trace.fallbacks:
        return "KV had to be recomputed; the router's log names the cause"
    if is_split and not (reply.trace.prefill_worker and reply.trace.pulled_tokens):
        return "the prompt did not go through prefill and a store; see `kvrelay status`"
    return ""


target, models = sys.argv[1:]
key = os.environ["KVRELAY_API_KEY"].strip()
tls = os.environ.get("KVRELAY_SSL_CA_CERTS") or False
with kvrelay.Client(target, api_key=key, tls=tls, timeout=240) as client:
    problems = [
        f"{own['model'] or 'the first model'}: {problem}"
        for own in json.loads(models)
        if (problem := problem_of(client, own["model"] or None, own["split"]))
    ]
sys.exit("\n".join(problems) or 0)
