"""Twenty turns of a tool loop on a real model and its real template, in every dialect."""

from contextlib import closing

from tests.clients.conftest import AGENT_MODEL
from tests.cluster.harness import new_salt
from tests.dialects.talks import TALKS, assert_only_new_tokens_are_computed, computed

CITIES = (
    *("Paris", "Rome", "Oslo", "Lima", "Cairo", "Tokyo", "Zürich", "Quito", "Delhi", "São Paulo"),
)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "get_weather", "description": "Get a city's weather.", "parameters": SCHEMA}]


def loop(cluster, talk_type, stream):
    """For each city, one turn calls the tool and the next answers from its result."""
    options = {"model": AGENT_MODEL, "temperature": 0, "seed": 1, "cache_salt": new_salt()}
    turns = []
    with closing(talk_type(cluster, "Be brief.", TOOLS, stream=stream, **options)) as talk:
        for degrees, city in enumerate(CITIES, 11):
            talk.say(f"What is the weather in {city}?")
            turns.append(talk.reply())
            assert turns[-1].calls, turns[-1].text
            talk.give([(call_id, f"{degrees} degrees") for call_id, _, _ in turns[-1].calls])
            turns.append(talk.reply())
            assert str(degrees) in turns[-1].text
    return turns


def test_each_turn_has_the_same_tokens_and_computes_only_its_new_ones(granite):
    """`pytest -s` shows the figures of docs/dialects.md."""
    loops = [loop(granite, talk, stream=number % 2 == 1) for number, talk in enumerate(TALKS)]
    for talk, turns in zip(TALKS, loops, strict=True):
        assert len(turns) == 20 and turns == loops[0]
        rewritten = assert_only_new_tokens_are_computed(turns)
        sent, costs = sum(len(turn.prompt) for turn in turns), list(map(computed, turns))
        print(f"{talk.__name__}: computed {sum(costs)} of {sent}: {costs}; rewritten: {rewritten}")
