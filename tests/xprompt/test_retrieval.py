from xprops.records import Text
from xprops.xprompt.prompt_builder import PromptBuilder, sample_few_shot_examples
from xprops.xprompt.retrieval import ExampleRetriever

TRAIN_TEXTS = [
    Text("Sailor", "The harbour froze."),
    Text("Sailor", "A storm tore our mainsail."),
    Text("Sailor", "Storms, storms and more storms."),
    Text("Sailor", "We ate biscuits."),
    Text("Baker", "A storm closed my shop."),
]


def test_retriever_returns_same_author_texts_in_ascending_similarity():
    examples = ExampleRetriever(TRAIN_TEXTS, 2, seed=0).retrieve_examples("Sailor", "storms")
    assert examples == "A storm tore our mainsail.\nStorms, storms and more storms.\n"


def test_query_without_match_retrieves_k_shot_sample():
    examples = ExampleRetriever(TRAIN_TEXTS, 2, seed=3).retrieve_examples("Sailor", "qqq")
    assert set(examples.splitlines()) == set(sample_few_shot_examples(TRAIN_TEXTS, 2, 3)["Sailor"].splitlines())


def test_prompt_depends_on_keyword_and_not_on_target_text(make_xprompt_model):
    model = make_xprompt_model()
    model.templates.test = "{examples}"
    builder = PromptBuilder(model, ["{examples}"], 0, {"Sailor": "sampled\n"}, ExampleRetriever(TRAIN_TEXTS, 1, 0))
    text = Text("Sailor", "We ate biscuits again.", keyword="harbour")
    assert builder.build_ood_prompt(text, "Sailor", "test") == ("The harbour froze.\n",)
    assert builder.build_id_prompt(text, "Sailor") == ("sampled\n",)
