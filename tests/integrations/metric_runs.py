from tests.integrations.features.scenarios import describe, generate, running


def count_one_request(model, engine):
    with running(model, **engine) as llm:
        generate(llm, [[5] * 1024], max_tokens=3)
        return describe(llm, [], [])["counters"]
