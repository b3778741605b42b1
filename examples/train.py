"""Teaches a small model to answer sums briefly, by reinforcement learning.

    kvrelay serve HuggingFaceTB/SmolLM2-135M-Instruct --allowed-lora-paths ./checkpoints
    python examples/train.py ./checkpoints

kvrelay samples, `peft` takes a gradient step, the server gets the new policy, and that repeats.
"""

import argparse
import copy
import random
import re
import shutil
import statistics
from pathlib import Path

import peft
import torch
import transformers

import kvrelay

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = "policy"
QUESTIONS, CHOICES, MAX_TOKENS = 4, 8, 16
TEMPERATURE, LEARNING_RATE = 0.9, 1e-3
MOST_WEIGHT = 2.0  # of a token that the trainer finds likelier than the server did


def question(left: int, right: int) -> list[dict[str, str]]:
    return [
        {"role": "system", "content": "You do sums."},
        {"role": "user", "content": f"What is {left} + {right}?"},
    ]


def reward(choice: kvrelay.Choice, answer: int) -> float:
    """Nothing unless the last number is right. Then from 0.5 to 1, the shorter the better."""
    if re.findall(r"\d+", choice.text)[-1:] != [str(answer)]:
        return 0.0
    return 1 - 0.5 * (len(choice.token_ids) - 1) / MAX_TOKENS


def add_gradient(policy: peft.PeftModel, reply: kvrelay.Reply, rewards: list[float]) -> float:
    """Favours the choices that beat their group. Returns how far the server's logprobs are off."""
    assert reply.prompt_token_ids
    tokens, sampled, is_real = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        for rows in (
            [choice.token_ids for choice in reply.choices],
            [[entry.logprob for entry in choice.logprobs] for choice in reply.choices],
            [[True] * len(choice.token_ids) for choice in reply.choices],
        )
    )
    prompts = torch.tensor(reply.prompt_token_ids).expand(CHOICES, -1)
    inputs = torch.cat([prompts, tokens[:, :-1]], 1)
    logits = policy(input_ids=inputs, logits_to_keep=tokens.shape[1]).logits
    logprobs = (logits / TEMPERATURE).log_softmax(2).gather(2, tokens[..., None])[..., 0]

    # The server's logprobs are those that the tokens were drawn with, so this ratio is near 1.
    gaps = logprobs.detach() - sampled
    weights = gaps.exp().clamp(max=MOST_WEIGHT) * is_real
    advantages = torch.tensor(rewards) - statistics.fmean(rewards)
    loss = -(advantages[:, None] * weights * logprobs).sum() / (QUESTIONS * CHOICES)
    loss.backward()
    return float(gaps[is_real].abs().mean())


def publish(client: kvrelay.Client, policy: peft.PeftModel, folder: Path, *, merge: bool) -> str:
    """Has the server sample from the policy as it now is. Returns the `model` to ask for."""
    if merge:
        copy.deepcopy(policy).merge_and_unload().to(torch.bfloat16).save_pretrained(folder)
        return client.update_weights(folder).model
    policy.save_pretrained(str(folder))
    return client.load_lora_adapter(ADAPTER, folder, load_inplace=True)["name"]


def train(client: kvrelay.Client, checkpoints: Path, steps: int, *, merge: bool) -> None:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    policy = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    assert isinstance(policy, peft.PeftModel)
    optimizer = torch.optim.Adam(policy.parameters(), LEARNING_RATE)
    chance, model = random.Random(0), publish(client, policy, checkpoints / "0", merge=merge)
    for step in range(1, steps + 1):
        pairs = [(chance.randint(1, 9), chance.randint(1, 9)) for _ in range(QUESTIONS)]
        replies = client.generate_many(
            [question(*pair) for pair in pairs],
            seeds=[chance.getrandbits(31) for _ in pairs],
            model=model,
            n=CHOICES,
            max_tokens=MAX_TOKENS,
            temperature=TEMPERATURE,
            logprobs=0,
            logprobs_mode="processed_logprobs",
            return_prompt_token_ids=True,
        )
        rewards, gaps = [], []
        for pair, reply in zip(pairs, replies, strict=True):
            rewards += (group := [reward(choice, sum(pair)) for choice in reply.choices])
            gaps.append(add_gradient(policy, reply, group))
        optimizer.step()
        optimizer.zero_grad()

        publish(client, policy, checkpoints / str(step), merge=merge)
        shutil.rmtree(checkpoints / str(step - 1))
        print(
            f"step {step:2}  reward {statistics.fmean(rewards):.3f}  "
            f"logprob gap {statistics.fmean(gaps):.4f}  {pairs[0]} -> {replies[0].text!r}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Teach a small model to answer sums briefly.")
    parser.add_argument("checkpoints", type=Path, help="a folder that the server may load from")
    parser.add_argument("--target", default="localhost:50051")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--merge", action="store_true", help="send merged weights, not an adapter")
    flags = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with kvrelay.Client(flags.target) as client:
        train(client, flags.checkpoints.resolve(), flags.steps, merge=flags.merge)


if __name__ == "__main__":
    main()
